"""Figures on a step, gathered over micro-batches and ranks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from areal_bus.learning.ranks import Ranks
from areal_bus.learning.routing import RoutingFigures
from areal_bus.learning.tokens import Tokens
from areal_bus.models.routers import Routers

_MEANS = (
    "clip_share",
    "kl",
    "teacher_kl",
    "value_loss",
    "logprob_gap",
    "logprob_gap_at_lag_0",
    "weight_mean",
    "weight_square",
)


class Health:
    """Running totals. They stay on the device until the step ends, so that the CPU never waits for them."""

    def __init__(self, device: torch.device, routers: Routers | None = None) -> None:
        self._totals = {name: torch.zeros(2, dtype=torch.float64, device=device) for name in _MEANS}
        self._tokens = 0
        self._routing = RoutingFigures(routers, device) if routers and routers.layers else None

    @torch.no_grad()
    def add(self, tokens: Tokens, figures: Mapping[str, Tensor]) -> None:
        if tokens.is_filler:
            return
        self._tokens += len(tokens.ids_N)
        if self._routing:
            self._routing.add(tokens)
        if tokens.before_N is not None and "clip_share" in figures:  # a supervised loss has no ratios
            drift_N = (tokens.before_N - tokens.behaviour_N).double()
            weight_N, fresh_N = drift_N.exp(), tokens.lags_N == 0
            figures = {
                **figures,
                "logprob_gap": drift_N.abs(),
                "weight_mean": weight_N,
                "weight_square": weight_N.square(),
            }
            fresh_gap = (drift_N.abs() * fresh_N).sum()
            self._totals["logprob_gap_at_lag_0"] += torch.stack([fresh_gap, fresh_N.sum()])
        for name, values_N in figures.items():
            self._totals[name][0] += values_N.sum()
            self._totals[name][1] += len(values_N)

    def report(self, ranks: Ranks) -> dict[str, float]:
        """A figure that covers no token is NaN."""
        tokens, *totals = ranks.sum([self._tokens, *torch.cat(list(self._totals.values())).tolist()])
        means = {
            name: total / count if count else math.nan
            for name, total, count in zip(_MEANS, totals[::2], totals[1::2], strict=True)
        }
        mean, square = means["weight_mean"], means.pop("weight_square")
        if self._routing:
            means |= self._routing.report(ranks)
        return means | {
            "weight_std": math.sqrt(abs(square - mean * mean)),
            "weight_ess": mean * mean / square if square else math.nan,
            "trained_tokens": int(tokens),
        }
