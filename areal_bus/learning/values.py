"""PPO's critic: advantages from the value head's estimates, and its loss."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from areal_bus.config.algorithm import Algorithm
from areal_bus.learning.advantages import EPSILON
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.tokens import Tokens


def gae(values: Sequence[float], reward: float, gamma: float, decay: float) -> list[float]:
    """One answer's advantages. The reward comes with its last token, and the value after that is 0."""
    outcomes = [*(gamma * value for value in values[1:]), reward]
    errors = [outcome - value for outcome, value in zip(outcomes, values, strict=True)]
    return list(accumulate(reversed(errors), lambda later, error: error + gamma * decay * later))[::-1]


def estimate_advantages(batch: Sequence[Tokens], algorithm: Algorithm, ranks: Ranks) -> None:
    """Turn the rewards in `advantages_N` into advantages, and set the values' targets."""
    moments = [0.0, 0.0, 0.0]
    for tokens in batch:
        assert tokens.values_N is not None
        by_answer = (all_N.cpu().split(tokens.lengths) for all_N in (tokens.values_N, tokens.advantages_N))
        estimates: list[float] = []
        for values, rewards in zip(*by_answer, strict=True):
            estimates += gae(values.tolist(), rewards[0].item(), algorithm.gamma, algorithm.gae_lambda)
        tokens.advantages_N = tokens.values_N.new_tensor(estimates)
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
