import numpy as np
import pytest

from areal_bus.weights.deltas import apply_difference, difference


@pytest.mark.parametrize("seed", range(20))
def test_a_delta_is_lossless_for_any_bytes(seed):
    chance = np.random.default_rng(seed)
    base = chance.integers(0, 1 << 16, chance.integers(500, 5000), dtype=np.uint16)
    target = np.where(
        chance.random(base.size) < chance.choice([0, 0.02, 0.5]), chance.permutation(base), base
    )
    delta = difference(base.tobytes(), target.tobytes())
    assert apply_difference(base.tobytes(), delta) == target.tobytes()
    with pytest.raises(ValueError):
        apply_difference(base.tobytes(), b"not a delta")
    assert difference(base.tobytes(), chance.bytes(base.nbytes)) is None
