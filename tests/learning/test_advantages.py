"""From rewards to advantages."""

import math

import pytest
from pydantic import ValidationError

from areal_bus.learning.advantages import centred
from areal_bus.records import Answer
from tests.support.batches import (
    make_batch,
    samples_of,
)


@pytest.mark.parametrize("rewards", [[0.35] * 7, [0.1 + 0.2, 0.3, 0.3], [1.0], [1e6 + 0.35] * 3])
def test_equal_rewards_and_a_group_of_one_have_no_advantage(rewards):
    assert centred(rewards) == [0.0] * len(rewards)


def test_a_nan_reward_cannot_enter_a_batch():
    with pytest.raises(ValidationError):
        Answer.of([1], [-1.0], [0], math.nan)


def test_each_group_is_normalised_by_its_own_graded_answers(tiny_model):
    samples = samples_of(make_batch(tiny_model, [[0.0, None, 1.0], [5.0, 6.0, 7.0]]))
    assert [sample.advantage for sample in samples] == pytest.approx(
        [-(0.5**0.5), 0.5**0.5, -1, 0, 1], abs=1e-5
    )
