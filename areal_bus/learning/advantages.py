"""How much better each answer is than its peers."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from areal_bus import users_code
from areal_bus.config.algorithm import Algorithm
from areal_bus.errors import UserError
from areal_bus.records import Answer, Group, all_equal

EPSILON = 1e-6
ByGroup = list[list[float]]


class Sample(NamedTuple):
    """An answer that counts in the loss."""

    group: int
    prompt_ids: NDArray[np.int32]
    answer: Answer
    advantage: float  # under GAE, still its reward


def centred(rewards: Sequence[float], normalise: bool = True) -> list[float]:
    if all_equal(rewards):
        return [0.0] * len(rewards)
    mean, scale = statistics.fmean(rewards), statistics.stdev(rewards) + EPSILON if normalise else 1
    return [(reward - mean) / scale for reward in rewards]


def within_groups(rewards: ByGroup, normalise: bool) -> ByGroup:
    return [centred(group, normalise) for group in rewards]


def over_the_batch(rewards: ByGroup, normalise: bool) -> ByGroup:
    advantages = iter(centred(list(chain(*rewards)), normalise))
    return [list(islice(advantages, len(group))) for group in rewards]


def leave_one_out(rewards: ByGroup, normalise: bool) -> ByGroup:
    """The distance from the others' mean is n / (n - 1) times that from the mean of all n."""
    return [
        [each * len(group) / max(len(group) - 1, 1) for each in centred(group, normalise)]
        for group in rewards
    ]


_BUILT_IN: dict[str, Callable[[ByGroup, bool], ByGroup]] = {
    "group": within_groups,
    "batch": over_the_batch,
    "leave_one_out": leave_one_out,
    "gae": lambda rewards, _: rewards,  # its baseline comes from the model
}


class Advantages:
    def __init__(self, algorithm: Algorithm, longest_answer: int) -> None:
        self._algorithm, self._longest = algorithm, longest_answer
        self._users = None
        if users_code.is_users(algorithm.advantage):
            self._users = users_code.load_strictly(algorithm.advantage, "algorithm.advantage")

    def __call__(self, batch: Sequence[Group]) -> list[Sample]:
        """An answer whose grading failed leaves both the baseline and the loss."""
        answers = [[answer for answer in group.answers if answer.trainable] for group in batch]
        advantages = self._from_rewards([list(map(self._shaped_reward, group)) for group in answers])
        return [
            Sample(index, group.prompt_ids, answer, advantage)
            for index, group in enumerate(batch)
            for answer, advantage in zip(answers[index], advantages[index], strict=True)
        ]

    def _shaped_reward(self, answer: Answer) -> float:
        assert answer.reward is not None
        algorithm = self._algorithm
        excess = 1 - (self._longest - answer.ids.size) / (algorithm.overlong_share * self._longest)
        penalty = algorithm.overlong_penalty * min(max(excess, 0), 1)
        return (answer.reward - penalty + algorithm.reward_bias) * algorithm.reward_scale

    def _from_rewards(self, rewards: ByGroup) -> ByGroup:
        if not self._users:
            return _BUILT_IN[self._algorithm.advantage](rewards, self._algorithm.normalise)
        sizes, returned = list(map(len, rewards)), self._users(rewards)
        try:
            advantages = [list(map(float, group)) for group in returned]
        except (TypeError, ValueError):
            advantages = []
        if list(map(len, advantages)) != sizes or not all(map(math.isfinite, chain(*advantages))):
            raise UserError(
                f"algorithm.advantage returned {returned!r:.200}. It gets a list of rewards for each group, "
                "and must return finite numbers in the same shape."
            )
        return advantages
