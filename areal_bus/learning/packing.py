"""Cutting a batch into minibatches, and those into each rank's micro-batches under a token budget."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import groupby

from areal_bus.learning.advantages import Sample

Unit = list[Sample]  # answers to one prompt, which is computed once for all of them
MicroBatch = list[Unit]


def minibatches(samples: Sequence[Sample], count: int) -> list[Sequence[Sample]]:
    """Consecutive and even in size, so that groups stay together."""
    parts = (
        samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)
    )
    return [part for part in parts if part]


def unit_tokens(unit: Unit) -> int:
    # An answer's last token predicts nothing, so it is not fed in.
    return unit[0].prompt_ids.size + sum(sample.answer.ids.size - 1 for sample in unit)


def share_out(samples: Sequence[Sample], budget: int, ranks: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches, with balanced tokens. Some are empty, so that all ranks have as many."""
    # A group is split when keeping it whole would leave a rank with more than its share.
    fair_share = sum(map(unit_tokens, _units(samples, budget))) // ranks
    units = _units(samples, budget if ranks == 1 else min(budget, fair_share // 8))
    shares: list[list[Unit]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for unit in sorted(units, key=unit_tokens, reverse=True):
        load, rank = loads[0]
        shares[rank].append(unit)
        heapq.heapreplace(loads, (load + unit_tokens(unit), rank))
    count = 1
    while True:
        packed = [_micro_batches(share, budget, count) for share in shares]
        if (most := max(map(len, packed))) <= count:
            return [each + [[]] * (most - len(each)) for each in packed]
        count = most


def _micro_batches(longest_first: Sequence[Unit], budget: int, at_least: int) -> list[MicroBatch]:
    """The paper's algorithm 1: longest first, into the one with room that holds the fewest sequences.

    A single answer that exceeds the budget gets a micro-batch to itself.
    """
    packed: list[MicroBatch] = []
    tokens: list[int] = []
    sequences: list[int] = []
    for unit in longest_first:
        size = unit_tokens(unit)
        with_room = [index for index, used in enumerate(tokens) if used + size <= budget]
        if len(packed) < at_least or not with_room:
            with_room = [len(packed)]
            packed.append([])
            tokens.append(0)
            sequences.append(0)
        chosen = min(with_room, key=sequences.__getitem__)
        packed[chosen].append(unit)
        tokens[chosen] += size
        sequences[chosen] += len(unit)
    return packed


def _units(samples: Sequence[Sample], budget: int) -> Iterator[Unit]:
    for _, group in groupby(samples, key=lambda sample: sample.group):
        unit: Unit = []
        for sample in group:
            if unit and unit_tokens([*unit, sample]) > budget:
                yield unit
                unit = []
            unit.append(sample)
        yield unit
