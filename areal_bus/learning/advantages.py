"""How much better each answer is than its group."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from areal_bus.records import Answer, Group

_EPSILON = 1e-6


class Sample(NamedTuple):
    """An answer that counts in the loss."""

    group: int
    prompt_ids: NDArray[np.int32]
    answer: Answer
    advantage: float


def group_normalised(rewards: Sequence[float]) -> list[float]:
    # Compared directly: the deviation of equal rewards is rounding noise, which dividing would blow up.
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


def samples_of(batch: Sequence[Group]) -> list[Sample]:
    """An answer whose grading failed leaves both its group's baseline and the loss."""
    samples = []
    for index, group in enumerate(batch):
        answers = [answer for answer in group.answers if answer.trainable]
        advantages = group_normalised([answer.reward for answer in answers if answer.reward is not None])
        samples += [Sample(index, group.prompt_ids, *pair) for pair in zip(answers, advantages, strict=True)]
    return samples
