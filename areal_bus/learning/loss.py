"""Decoupled PPO: the paper's equation 5."""

from typing import NamedTuple

import torch
from torch import Tensor


class TokenLosses(NamedTuple):
    loss_N: Tensor
    clipped_N: Tensor


def decoupled_ppo(
    logprobs_N: Tensor, proximal_N: Tensor, behaviour_N: Tensor, advantages_N: Tensor, clip: float
) -> TokenLosses:
    """The trust region is around the weights before the step. The behaviour weight corrects for lag."""
    weight_N = (proximal_N - behaviour_N).exp()
    ratio_N = (logprobs_N - proximal_N).exp()
    free_N, bounded_N = ratio_N * advantages_N, ratio_N.clamp(1 - clip, 1 + clip) * advantages_N
    return TokenLosses(-weight_N * torch.minimum(free_N, bounded_N), bounded_N < free_N)
