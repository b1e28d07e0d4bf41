"""Which token follows which in a linear-attention layer, as an `AttentionLayout` says it for attention."""

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from areal_bus.models import delta_rule
from areal_bus.models.delta_rule import Convolution, DeltaInputs, Sequences

NO_TOKEN = -1


class Kernels(NamedTuple):
    """delta_rule.py describes each, and has the plain ones."""

    convolve: Callable[[Tensor, Convolution], Tensor] = delta_rule.convolve
    scan: Callable[[DeltaInputs, Sequences, Tensor | None], tuple[Tensor, Tensor]] = delta_rule.scan
    step: Callable[[DeltaInputs, Tensor], Tensor] = delta_rule.step


class Recurrence(Protocol):
    """Each layer calls both methods once, in this order, on the whole row of T tokens."""

    def convolve(self, inputs_TC: Tensor, convolution: Convolution, kernels: Kernels) -> Tensor: ...

    def scan(self, inputs: DeltaInputs, kernels: Kernels) -> Tensor: ...


class _Round(NamedTuple):
    sequences: Sequences
    first_states_B: Tensor  # places in a table of a zero state and then the last states of `source_rounds`
    source_rounds: list[int]


class TreeRecurrence:
    """For segments that lie end to end, each of which goes on from a token of an earlier one, or from none.

    A state is known only at the end of what a kernel is given. So segments are cut into pieces at the tokens
    that others go on from, and scanned in rounds. A prompt `P` with answers `a` and `b` lies in the row as
    `P a b`. The first round scans `P`, and the second scans `a` and `b`, each from `P`'s last state.
    """

    def __init__(self, lengths: Sequence[int], previous: Sequence[int], device: torch.device) -> None:
        self._starts, self._previous, self._device = [0, *accumulate(lengths)], previous, device
        self._with_tails: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, inputs_TC: Tensor, convolution: Convolution, kernels: Kernels) -> Tensor:
        """Each segment is preceded by a copy of the few tokens that it sees, so one plain pass is right."""
        if convolution.tail not in self._with_tails:
            self._with_tails[convolution.tail] = self._insert_tails(convolution.tail)
        tokens_L, places_T = self._with_tails[convolution.tail]
        inputs_LC = F.pad(inputs_TC, (0, 0, 1, 0)).index_select(0, tokens_L)
        return kernels.convolve(inputs_LC[None], convolution).squeeze(0).index_select(0, places_T)

    def scan(self, inputs: DeltaInputs, kernels: Kernels) -> Tensor:
        rounds, tokens_T, places_T = self._schedule
        sizes = [sum(round_.sequences.lengths) for round_ in rounds]
        by_round = zip(*(tensor.split(sizes) for tensor in inputs.select(tokens_T)), strict=True)
        outputs: list[Tensor] = []
        last_states: list[Tensor] = []
        for (sequences, first_states_B, source_rounds), parts in zip(rounds, by_round, strict=True):
            states_BHKV = None
            if known := [last_states[source] for source in source_rounds]:
                states_BHKV = torch.cat([torch.zeros_like(known[0][:1]), *known])
                states_BHKV = states_BHKV.index_select(0, first_states_B)
            outputs_THV, states_BHKV = kernels.scan(DeltaInputs(*parts), sequences, states_BHKV)
            outputs.append(outputs_THV)
            last_states.append(states_BHKV)
        return torch.cat(outputs).index_select(0, places_T)

    def _insert_tails(self, tail: int) -> tuple[Tensor, Tensor]:
        """The longer row, in which 0 is a row of zeros and n is token n - 1. Then each token's output."""
        starts, segments = np.array(self._starts[:-1]), len(self._previous)
        before = np.append(np.arange(self._starts[-1]) - 1, NO_TOKEN)  # so that NO_TOKEN precedes itself
        before[starts] = self._previous
        places = np.arange(self._starts[-1]) + tail * np.repeat(np.arange(segments), np.diff(self._starts))
        tokens, earlier = np.empty(len(places) + tail * segments, np.int64), starts
        tokens[places + tail] = np.arange(len(places))
        for distance in range(1, tail + 1):
            earlier = before[earlier]
            tokens[places[starts] + tail - distance] = earlier
        return torch.from_numpy(tokens + 1).to(self._device), torch.from_numpy(places).to(self._device)

    @cached_property
    def _schedule(self) -> tuple[list[_Round], Tensor, Tensor]:
        """The rounds, the tokens in their order, and each token's place in that order."""
        cuts = sorted({*self._starts, *(token + 1 for token in self._previous)})
        previous = dict(zip(self._starts, self._previous, strict=False))
        parents = [bisect(cuts, previous.get(start, start - 1)) - 1 for start in cuts[:-1]]
        depths = {NO_TOKEN: -1}
        for piece, parent in enumerate(parents):
            depths[piece] = depths[parent] + 1
        # Pieces that nothing goes on from hold most tokens. They wait for the last round, and run together.
        members: list[list[int]] = [[] for _ in range(max(depths.values()) + 1)]
        continued = set(parents)
        for piece in range(len(parents)):
            members[depths[piece] if piece in continued else -1].append(piece)
        spans, rounds = list(pairwise(cuts)), []
        for pieces in members:
            sources = sorted({depths[parents[piece]] for piece in pieces} - {-1})
            table = [NO_TOKEN, *(piece for source in sources for piece in members[source])]
            places = {piece: place for place, piece in enumerate(table)}
            first_states_B = torch.tensor([places[parents[piece]] for piece in pieces], device=self._device)
            lengths = [spans[piece][1] - spans[piece][0] for piece in pieces]
            rounds.append(_Round(Sequences(lengths, self._device), first_states_B, sources))
        tokens = np.concatenate([np.arange(*spans[piece]) for pieces in members for piece in pieces])
        tokens_T, places_T = (torch.from_numpy(x).to(self._device) for x in (tokens, np.argsort(tokens)))
        return rounds, tokens_T, places_T
