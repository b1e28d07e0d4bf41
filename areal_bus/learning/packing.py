"""Cutting a batch into minibatches, and those into each rank's micro-batches under a token budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from areal_bus.learning.advantages import TrainingAnswer

PromptAnswers = list[TrainingAnswer]  # answers to one prompt, which is computed once for all of them
MicroBatch = list[PromptAnswers]
USUAL_BREAK_EVEN = 32768  # see attention_break_even: Qwen2.5 has 23,000 at 1.5B and 49,000 at 7B


def minibatches(samples: Sequence[TrainingAnswer], count: int) -> list[Sequence[TrainingAnswer]]:
    """Consecutive and even in size, so that groups stay together."""
    parts = (
        samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)
    )
    return [part for part in parts if part]


def unit_tokens(unit: PromptAnswers) -> int:
    # An answer's last token predicts nothing, so it is not fed in.
    return unit[0].prompt_ids.size + sum(sample.answer.ids.size - 1 for sample in unit)


def unit_cost(unit: PromptAnswers, break_even: float) -> float:
    """Its time, counted in tokens. Attention doubles the cost of a sequence of `break_even` tokens."""
    prompt = unit[0].prompt_ids.size
    squares = prompt**2 + sum((prompt + sample.answer.ids.size - 1) ** 2 - prompt**2 for sample in unit)
    return unit_tokens(unit) + squares / break_even


def attention_break_even(parameters: int, layers: int, width: int) -> float:
    """The length at which a sequence's attention takes as long as its linear layers.

    Forward and backward, n tokens take 6 n operations a parameter, and 7 n² for each unit of a layer's
    width in attention, whose kernel does them at about three quarters of the speed.
    """
    return 6 * parameters / (7 / 0.75 * layers * width)


def share_out(
    samples: Sequence[TrainingAnswer], budget: int, ranks: int, break_even: float = USUAL_BREAK_EVEN
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. Some are empty, so that all ranks have as many.

    Sharded ranks gather each layer together, so every round of one micro-batch a rank lasts as long as its
    dearest. Micro-batches of like cost therefore share a round.
    """
    if ranks == 1:
        units = sorted(_units(samples, budget), key=unit_tokens, reverse=True)
        return [_micro_batches(units, budget)]
    packed = _even_micro_batches(_small_units(samples, budget, ranks), budget, ranks, break_even)
    shares: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    for number, micro_batch in enumerate(packed):
        shares[number % ranks].append(micro_batch)
    return shares


def _micro_batches(longest_first: Sequence[PromptAnswers], budget: int) -> list[MicroBatch]:
    """The paper's algorithm 1: longest first, into the one with room that holds the fewest sequences.

    A single answer that exceeds the budget gets a micro-batch to itself.
    """
    packed: list[MicroBatch] = []
    tokens: list[int] = []
    sequences: list[int] = []
    for unit in longest_first:
        size = unit_tokens(unit)
        with_room = [index for index, used in enumerate(tokens) if used + size <= budget]
        if not with_room:
            with_room = [len(packed)]
            packed.append([])
            tokens.append(0)
            sequences.append(0)
        chosen = min(with_room, key=sequences.__getitem__)
        packed[chosen].append(unit)
        tokens[chosen] += size
        sequences[chosen] += len(unit)
    return packed


def _even_micro_batches(
    units: list[PromptAnswers], budget: int, ranks: int, break_even: float
) -> list[MicroBatch]:
    """Whole rounds of them, dearest first. Each unit, dearest first, goes into the cheapest with room."""
    units = sorted(units, key=lambda unit: unit_cost(unit, break_even), reverse=True)
    filled = sum(min(unit_tokens(unit) / max(budget, 1), 1) for unit in units)
    packed: list[MicroBatch] = [[] for _ in range(ranks * math.ceil(filled / ranks))]
    tokens, costs = np.zeros(len(packed)), np.zeros(len(packed))
    for unit in units:
        size = unit_tokens(unit)
        has_room = (tokens + size <= budget) | (tokens == 0)
        if not has_room.any():
            packed += [[] for _ in range(ranks)]
            tokens, costs = np.pad(tokens, (0, ranks)), np.pad(costs, (0, ranks))
            has_room = tokens == 0
        chosen = int(np.where(has_room, costs, np.inf).argmin())
        packed[chosen].append(unit)
        tokens[chosen] += size
        costs[chosen] += unit_cost(unit, break_even)
    return [packed[index] for index in np.argsort(-costs, kind="stable")]


def _small_units(samples: Sequence[TrainingAnswer], budget: int, ranks: int) -> list[PromptAnswers]:
    """Small units pack more evenly, but each computes its prompt again, so a long prompt's stay large."""
    fair_share = sum(map(unit_tokens, _units(samples, budget))) // ranks
    units: list[PromptAnswers] = []
    for _, members in groupby(samples, key=lambda sample: sample.group):
        group = list(members)
        worth_splitting = max(budget // 4, 32 * group[0].prompt_ids.size)
        units += _units(group, min(budget, fair_share // 8, worth_splitting))
    return units


def _units(samples: Sequence[TrainingAnswer], budget: int) -> Iterator[PromptAnswers]:
    for _, group in groupby(samples, key=lambda sample: sample.group):
        unit: PromptAnswers = []
        for sample in group:
            if unit and unit_tokens([*unit, sample]) > budget:
                yield unit
                unit = []
            unit.append(sample)
        yield unit
