"""PPO's critic: advantages from the value head's estimates, and its loss."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from areal_bus.config.algorithm import Algorithm
from areal_bus.learning.advantages import EPSILON, TrainingAnswer
from areal_bus.learning.pieces import join_pieces
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.tokens import Tokens
from areal_bus.records import NOT_SAMPLED


def gae(
    values: Sequence[float], previous: Sequence[int], reward: float, gamma: float, decay: float
) -> list[float]:
    """One answer's advantages. `previous` is the sampled token before each on its path, or -1.

    A token that none follows gets the reward, and the value after it is 0. One that several follow, on
    different branches, gets the mean of what each would give it.
    """
    advantages, outcomes, followers = ([0.0] * (len(values) + 1) for _ in range(3))  # one more, for -1
    for token in reversed(range(len(values))):
        outcome = outcomes[token] / followers[token] if followers[token] else reward
        advantages[token] = outcome - values[token]
        outcomes[previous[token]] += gamma * (values[token] + decay * advantages[token])
        followers[previous[token]] += 1
    return advantages[:-1]


def _previous_tokens(whole: TrainingAnswer) -> list[int]:
    sampled = whole.answer.versions != NOT_SAMPLED
    # The same tree, with each sampled token's number in place of its id. Numbers rise along a path.
    numbers = np.where(sampled, np.cumsum(sampled) - 1, -1).astype(np.int32)
    numbered = whole.answer.model_copy(update={"raw_ids": numbers.tobytes()})
    previous = np.arange(np.count_nonzero(sampled)) - 1
    for path in numbered.paths(np.full(whole.prompt_ids.size, -1, np.int32)):
        own = numbers[path.own][sampled[path.own]]
        previous[own[:1]] = path.ids[: path.shared].max(initial=-1)
    return list(previous.tolist())


def _estimate(plan: Sequence[Tokens], algorithm: Algorithm, ranks: Ranks) -> None:
    def advantages(whole: TrainingAnswer, values_N: Tensor) -> Tensor:
        previous, gamma, decay = _previous_tokens(whole), algorithm.gamma, algorithm.gae_lambda
        return values_N.new_tensor(gae(values_N.tolist(), previous, whole.advantage, gamma, decay))

    pieces = []
    for tokens in plan:
        assert tokens.values_N is not None
        if tokens.piece:
            pieces.append((tokens, tokens.values_N[None]))
        else:
            by_answer = map(advantages, tokens.answers, tokens.values_N.cpu().split(tokens.lengths))
            tokens.advantages_N = torch.cat(list(by_answer)).to(tokens.device)
    for whole, (values_N,), places in join_pieces(pieces, ranks):
        advantages_N = advantages(whole, values_N)
        for tokens, place in places:
            tokens.advantages_N = advantages_N[place]


def estimate_advantages(plans: Sequence[Sequence[Tokens]], algorithm: Algorithm, ranks: Ranks) -> None:
    """Turn the rewards in each minibatch into advantages, and set the values' targets."""
    for plan in plans:
        _estimate(plan, algorithm, ranks)
    moments, batch = [0.0, 0.0, 0.0], [tokens for plan in plans for tokens in plan]
    for tokens in batch:
        assert tokens.values_N is not None
        tokens.returns_N = tokens.advantages_N + tokens.values_N
        if not tokens.is_filler:
            moments = [
                total + tokens.advantages_N.double().pow(n).sum().item() for n, total in enumerate(moments)
            ]
    if algorithm.normalise:
        count, total, squares = ranks.sum(moments)
        deviation = math.sqrt(max(squares - total * total / count, 0) / max(count - 1, 1))
        for tokens in batch:
            tokens.advantages_N = (tokens.advantages_N - total / count) / (deviation + EPSILON)


def value_loss(values_N: Tensor, tokens: Tokens, clip: float) -> Tensor:
    assert tokens.values_N is not None and tokens.returns_N is not None
    bounded_N = values_N.clamp(tokens.values_N - clip, tokens.values_N + clip)
    return torch.maximum((values_N - tokens.returns_N).square(), (bounded_N - tokens.returns_N).square()) / 2
