"""The learning rate over a run."""

from types import SimpleNamespace

import pytest

from areal_bus.learning.lr_schedule import lr_share


@pytest.mark.parametrize(
    ("decay", "shares"),
    [("none", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 0.7, 0.4]), ("cosine", [0.5, 1, 1, 0.775, 0.325])],
)
def test_the_learning_rate_warms_up_and_decays(decay, shares):
    train = SimpleNamespace(steps=5, warmup_steps=2, lr_decay=decay, final_lr_share=0.1)
    assert [lr_share(train, step) for step in range(1, 6)] == pytest.approx(shares)
