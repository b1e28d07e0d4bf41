"""Cutting a batch into minibatches, and those into each rank's micro-batches under a token budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from areal_bus.learning.advantages import Piece, TrainingAnswer
from areal_bus.learning.sequences import ScoredPath, SharedPrefixes
from areal_bus.records import NOT_SAMPLED

PromptAnswers = list[TrainingAnswer]  # answers to one task, whose shared prefixes are computed once
MicroBatch = list[PromptAnswers]
USUAL_BREAK_EVEN = 32768  # see attention_break_even: Qwen2.5 has 23,000 at 1.5B and 49,000 at 7B
# Attention copies the keys and values of all that comes before a branch, so many short branches on a long
# history would take quadratic memory. This many copies take about as much as one token's activations.
_COPIES_PER_TOKEN = 8


class _Load(NamedTuple):
    tokens: int = 0
    size: int = 0  # in the budget: the tokens, and the copies that branches need
    squares: int = 0  # twice the pairs of tokens in attention

    def plus(
        self, paths: Sequence[ScoredPath], prefixes: SharedPrefixes, are_branches: bool = False
    ) -> "_Load":
        """Also adds one answer's paths to `prefixes`. Those after the first are always branches."""
        tokens, size, squares = self
        for index, path in enumerate(paths):
            _, shared, own = prefixes.add(path)
            tokens += len(own)
            size += len(own) + (shared // _COPIES_PER_TOKEN if index or are_branches else 0)
            squares += path.ids.size**2 - shared**2
        return _Load(tokens, size, squares)

    def cost(self, break_even: float) -> float:
        """Its time, counted in tokens. Attention doubles the cost of a sequence of `break_even` tokens."""
        return self.tokens + self.squares / break_even


class _Part(NamedTuple):
    answers: PromptAnswers
    load: _Load


def minibatches(answers: Sequence[TrainingAnswer], count: int) -> list[Sequence[TrainingAnswer]]:
    """Consecutive and even in size, so that groups stay together."""
    bounds = [len(answers) * index // count for index in range(count + 1)]
    return [answers[start:end] for start, end in pairwise(bounds) if start < end]


def packed_tokens(answers: PromptAnswers) -> int:
    prefixes = SharedPrefixes()
    return sum(len(prefixes.add(path).own) for answer in answers for path in answer.paths())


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

    A budget of 0 is for a model that cannot pack, and gives each path a micro-batch of its own.

    Sharded ranks gather each layer together, so they run in rounds of one micro-batch each, and a round
    lasts as long as its costliest micro-batch. Those of similar cost therefore share a round.
    """
    answers = [piece for number, answer in enumerate(answers) for piece in _pieces(answer, number, budget)]
    if ranks == 1:
        return [_micro_batches(list(_by_prompt(answers, budget)), budget)]
    packed = _even_micro_batches(_split_for_ranks(answers, budget, ranks), budget, ranks, break_even)
    return [packed[rank::ranks] for rank in range(ranks)]


def _pieces(whole: TrainingAnswer, number: int, budget: int) -> list[TrainingAnswer]:
    """The answer itself, or pieces that are no larger than the budget or than its longest path."""
    if not whole.answer.branches:
        return [whole]
    paths = whole.paths()
    limit = budget and max(budget, *(path.ids.size for path in paths))
    runs: list[list[ScoredPath]] = []
    prefixes, load = SharedPrefixes(), _Load()
    for path in paths:
        load = load.plus([path], prefixes, are_branches=True)
        if not runs or not limit or load.size > limit:
            runs.append([])
            prefixes = SharedPrefixes()
            load = _Load().plus([path], prefixes)
        runs[-1].append(path)
    if len(runs) == 1:
        return [whole]
    sampled_so_far = np.cumsum(whole.answer.versions != NOT_SAMPLED)
    bounds = [0, *(int(sampled_so_far[run[-1].scored.stop - 1]) for run in runs)]
    return [
        whole._replace(piece=Piece(number, run, slice(start, end)))
        for run, (start, end) in zip(runs, pairwise(bounds), strict=True)
    ]


def _room_taken(part: _Part, budget: int) -> int:
    """A piece shares its micro-batch with nothing, because its loss may wait for the other pieces."""
    return max(part.load.size, budget + 1) if part.answers[0].piece else part.load.size


def _micro_batches(parts: Sequence[_Part], budget: int) -> list[MicroBatch]:
    """The paper's algorithm 1: longest first, into the micro-batch with room that has the fewest sequences.

    A single answer that exceeds the budget gets a micro-batch to itself.
    """
    packed: list[MicroBatch] = []
    tokens: list[int] = []
    sequences: list[int] = []
    for part in sorted(parts, key=lambda part: part.load.size, reverse=True):
        answers, size = part.answers, _room_taken(part, budget)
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


def _even_micro_batches(parts: list[_Part], budget: int, ranks: int, break_even: float) -> list[MicroBatch]:
    """Whole rounds, costliest first. Answers go, costliest first, into the cheapest micro-batch with room."""
    parts = sorted(parts, key=lambda part: part.load.cost(break_even), reverse=True)
    filled = sum(min(_room_taken(part, budget) / max(budget, 1), 1) for part in parts)
    packed: list[MicroBatch] = [[] for _ in range(ranks * math.ceil(filled / ranks))]
    tokens, costs = np.zeros(len(packed)), np.zeros(len(packed))
    for part in parts:
        size = _room_taken(part, budget)
        has_room = (tokens + size <= budget) | (tokens == 0)
        if not has_room.any():
            packed += [[] for _ in range(ranks)]
            tokens, costs = np.pad(tokens, (0, ranks)), np.pad(costs, (0, ranks))
            has_room = tokens == 0
        chosen = int(np.where(has_room, costs, np.inf).argmin())
        packed[chosen].append(part.answers)
        tokens[chosen] += size
        costs[chosen] += part.load.cost(break_even)
    return [packed[index] for index in np.argsort(-costs, kind="stable")]


def _split_for_ranks(answers: Sequence[TrainingAnswer], budget: int, ranks: int) -> list[_Part]:
    """Split groups, which then pack more evenly. Each part repeats its prompt, so long prompts split less."""
    fair_share = sum(part.load.size for part in _by_prompt(answers, budget)) // ranks
    by_prompt: list[_Part] = []
    for _, members in groupby(answers, key=attrgetter("group")):
        group = list(members)
        worth_splitting = max(budget // 4, 32 * group[0].prompt_ids.size)
        by_prompt += _by_prompt(group, min(budget, fair_share // 8, worth_splitting))
    return by_prompt


def _by_prompt(answers: Sequence[TrainingAnswer], budget: int) -> Iterator[_Part]:
    """Each group's answers, in several parts if they exceed the budget. A piece is a part by itself."""
    for _, group in groupby(answers, key=attrgetter("group")):
        part, prefixes = _Part([], _Load()), SharedPrefixes()
        for answer in group:
            paths = answer.paths()
            if answer.piece:
                yield _Part([answer], _Load().plus(paths, SharedPrefixes()))
                continue
            load = part.load.plus(paths, prefixes)
            if part.answers and (load.size > budget or not budget):
                yield part
                part, prefixes = _Part([], _Load()), SharedPrefixes()
                load = part.load.plus(paths, prefixes)
            part = _Part([*part.answers, answer], load)
        if part.answers:
            yield part
