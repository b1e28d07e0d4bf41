"""How much better each answer is than its group."""

import math
import statistics
from collections.abc import Sequence
from itertools import chain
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


def samples_of(batch: Sequence[Group], over_the_batch: bool = False) -> list[Sample]:
    """An answer whose grading failed leaves both the baseline and the loss."""
    groups = [
        [
            Sample(index, group.prompt_ids, answer, answer.reward or 0.0)
            for answer in group.answers
            if answer.trainable
        ]
        for index, group in enumerate(batch)
    ]
    return [
        sample._replace(advantage=advantage)
        for peers in ([list(chain(*groups))] if over_the_batch else groups)
        for sample, advantage in zip(peers, group_normalised([each.advantage for each in peers]), strict=True)
    ]
