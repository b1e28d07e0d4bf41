"""Cutting a batch into minibatches, and those into each rank's micro-batches under a token budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter

import numpy as np

from areal_bus.learning.advantages import TrainingAnswer

PromptAnswers = list[TrainingAnswer]  # answers to one prompt, which is computed once for all of them
MicroBatch = list[PromptAnswers]
USUAL_BREAK_EVEN = 32768  # see attention_break_even: Qwen2.5 has 23,000 at 1.5B and 49,000 at 7B


def minibatches(answers: Sequence[TrainingAnswer], count: int) -> list[Sequence[TrainingAnswer]]:
    """Consecutive and even in size, so that groups stay together."""
    bounds = [len(answers) * index // count for index in range(count + 1)]
    return [answers[start:end] for start, end in pairwise(bounds) if start < end]


def packed_tokens(answers: PromptAnswers) -> int:
    # An answer's last token predicts nothing, so it is not fed in.
    fed = sum(training_answer.answer.ids.size - 1 for training_answer in answers)
    return answers[0].prompt_ids.size + fed


def _cost(answers: PromptAnswers, break_even: float) -> float:
    """Their time, counted in tokens. Attention doubles the cost of a sequence of `break_even` tokens."""
    prompt = answers[0].prompt_ids.size
    lengths = (prompt + training_answer.answer.ids.size - 1 for training_answer in answers)
    squares = prompt**2 + sum(length**2 - prompt**2 for length in lengths)
    return packed_tokens(answers) + squares / break_even


def attention_break_even(parameters: int, layers: int, width: int) -> float:
    """The length at which a sequence's attention takes as long as its linear layers.

    Forward and backward, n tokens take 6 n operations a parameter, and 7 n² for each unit of a layer's
    width in attention, whose kernel does them at about three quarters of the speed.
    """
    return 6 * parameters / (7 / 0.75 * layers * width)


def assign_to_ranks(
    answers: Sequence[TrainingAnswer], budget: int, ranks: int, break_even: float = USUAL_BREAK_EVEN
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. Some are empty, so that all ranks have as many.

    Sharded ranks gather each layer together, so they run in rounds of one micro-batch each, and a round
    lasts as long as its costliest micro-batch. Those of similar cost therefore share a round.
    """
    if ranks == 1:
        return [_micro_batches(sorted(_by_prompt(answers, budget), key=packed_tokens, reverse=True), budget)]
    packed = _even_micro_batches(_split_for_ranks(answers, budget, ranks), budget, ranks, break_even)
    return [packed[rank::ranks] for rank in range(ranks)]


def _micro_batches(longest_first: Sequence[PromptAnswers], budget: int) -> list[MicroBatch]:
    """The paper's algorithm 1: longest first, into the micro-batch with room that has the fewest sequences.

    A single answer that exceeds the budget gets a micro-batch to itself.
    """
    packed: list[MicroBatch] = []
    tokens: list[int] = []
    sequences: list[int] = []
    for answers in longest_first:
        size = packed_tokens(answers)
        with_room = [index for index, used in enumerate(tokens) if used + size <= budget]
        if not with_room:
            with_room = [len(packed)]
            packed.append([])
            tokens.append(0)
            sequences.append(0)
        chosen = min(with_room, key=sequences.__getitem__)
        packed[chosen].append(answers)
        tokens[chosen] += size
        sequences[chosen] += len(answers)
    return packed


def _even_micro_batches(
    by_prompt: list[PromptAnswers], budget: int, ranks: int, break_even: float
) -> list[MicroBatch]:
    """Whole rounds, costliest first. Answers go, costliest first, into the cheapest micro-batch with room."""
    by_prompt = sorted(by_prompt, key=lambda answers: _cost(answers, break_even), reverse=True)
    filled = sum(min(packed_tokens(answers) / max(budget, 1), 1) for answers in by_prompt)
    packed: list[MicroBatch] = [[] for _ in range(ranks * math.ceil(filled / ranks))]
    tokens, costs = np.zeros(len(packed)), np.zeros(len(packed))
    for answers in by_prompt:
        size = packed_tokens(answers)
        has_room = (tokens + size <= budget) | (tokens == 0)
        if not has_room.any():
            packed += [[] for _ in range(ranks)]
            tokens, costs = np.pad(tokens, (0, ranks)), np.pad(costs, (0, ranks))
            has_room = tokens == 0
        chosen = int(np.where(has_room, costs, np.inf).argmin())
        packed[chosen].append(answers)
        tokens[chosen] += size
        costs[chosen] += _cost(answers, break_even)
    return [packed[index] for index in np.argsort(-costs, kind="stable")]


def _split_for_ranks(answers: Sequence[TrainingAnswer], budget: int, ranks: int) -> list[PromptAnswers]:
    """Split groups, which then pack more evenly. Each part repeats its prompt, so long prompts split less."""
    fair_share = sum(map(packed_tokens, _by_prompt(answers, budget))) // ranks
    by_prompt: list[PromptAnswers] = []
    for _, members in groupby(answers, key=attrgetter("group")):
        group = list(members)
        worth_splitting = max(budget // 4, 32 * group[0].prompt_ids.size)
        by_prompt += _by_prompt(group, min(budget, fair_share // 8, worth_splitting))
    return by_prompt


def _by_prompt(answers: Sequence[TrainingAnswer], budget: int) -> Iterator[PromptAnswers]:
    """Each group's answers, in several parts if they exceed the budget."""
    for _, group in groupby(answers, key=attrgetter("group")):
        part: PromptAnswers = []
        for answer in group:
            if part and packed_tokens([*part, answer]) > budget:
                yield part
                part = []
            part.append(answer)
        yield part
