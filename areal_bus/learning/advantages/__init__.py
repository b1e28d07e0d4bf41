"""How much better each answer is than its peers.

Each file in this folder is a value of `algorithm.advantage`. It defines `advantages(rewards, normalise)`,
which takes a list of rewards for each group and returns advantages in the same shape.
"""

import math
import statistics
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from areal_bus import extensions, users_code
from areal_bus.config.algorithm import Algorithm
from areal_bus.errors import UserError
from areal_bus.learning.sequences import ScoredPath, scored_paths
from areal_bus.records import Answer, Group, ImageSpan, all_equal

EPSILON = 1e-6
ByGroup = list[list[float]]


class Piece(NamedTuple):
    """Consecutive paths of an answer that is too large for one micro-batch."""

    answer: int  # the same in all its pieces, and in no others of the minibatch
    paths: list[ScoredPath]
    sampled: slice  # which of the answer's sampled tokens they hold


class TrainingAnswer(NamedTuple):
    """An `Answer` that counts in the loss, with its prompt and its advantage."""

    group: int  # its group's index in the batch
    prompt_ids: NDArray[np.int32]
    answer: Answer
    advantage: float  # under GAE this is the reward, until values.py replaces it
    piece: Piece | None = None  # if only a part of it is meant
    prompt_images: Sequence[ImageSpan] = ()

    def paths(self) -> list[ScoredPath]:
        if self.piece:
            return self.piece.paths
        return scored_paths(self.answer, self.prompt_ids, self.prompt_images)


def centred(rewards: Sequence[float], normalise: bool = True) -> list[float]:
    if all_equal(rewards):
        return [0.0] * len(rewards)
    mean, scale = statistics.fmean(rewards), statistics.stdev(rewards) + EPSILON if normalise else 1
    return [(reward - mean) / scale for reward in rewards]


class Advantages:
    def __init__(self, algorithm: Algorithm, longest_answer: int) -> None:
        self._algorithm, self._longest = algorithm, longest_answer
        self._users_function = None
        if users_code.is_users(algorithm.advantage):
            self._users_function = users_code.load_strictly(algorithm.advantage, "algorithm.advantage")

    def __call__(self, batch: Sequence[Group]) -> list[TrainingAnswer]:
        """An answer whose grading failed is left out of both the baseline and the loss."""
        answers = [[answer for answer in group.answers if answer.trainable] for group in batch]
        rewards = [
            [self._shaped_reward(answer, group.prompt_of(answer).size) for answer in trainable]
            for group, trainable in zip(batch, answers, strict=True)
        ]
        advantages = self._from_rewards(rewards)
        return [
            TrainingAnswer(
                index,
                group.prompt_of(answer),
                answer,
                advantage,
                prompt_images=group.prompt_images_of(answer),
            )
            for index, group in enumerate(batch)
            for answer, advantage in zip(answers[index], advantages[index], strict=True)
        ]

    def _shaped_reward(self, answer: Answer, prompt_tokens: int) -> float:
        assert answer.reward is not None
        algorithm = self._algorithm
        room = self._longest - answer.length(prompt_tokens)
        excess = 1 - room / (algorithm.overlong_share * self._longest)
        penalty = algorithm.overlong_penalty * min(max(excess, 0), 1)
        return (answer.reward - penalty + algorithm.reward_bias) * algorithm.reward_scale

    def _from_rewards(self, rewards: ByGroup) -> ByGroup:
        if not self._users_function:
            built_in = extensions.load("advantage", self._algorithm.advantage)
            return list(built_in.advantages(rewards, self._algorithm.normalise))
        sizes, returned = list(map(len, rewards)), self._users_function(rewards)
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
