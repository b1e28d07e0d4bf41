"""Sharded ranks move in step, so a round of micro-batches lasts as long as its dearest."""

import random

import numpy as np
import pytest
import torch

from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.packing import assign_to_ranks, attention_break_even, packed_tokens
from areal_bus.learning.tokens import Tokens
from areal_bus.records import Answer
from tests.support.batches import (
    make_batch,
    samples_of,
)

BUDGET = 32768


def long_tailed_samples(seed, prompt=150, median=7000, groups=128):
    """A minibatch of the paper's recipes. Only sizes matter, so all its arrays are views of one."""
    chance = np.random.default_rng(seed)
    logs = chance.normal(0, 0.57, (groups, 1)) + chance.normal(0, 0.57, (groups, 16))
    zeros = np.zeros(27648, np.int32)

    def answer_of(size):
        raw = zeros[:size].data.cast("B")
        return Answer.model_construct(raw_ids=raw, raw_versions=raw)

    return [
        TrainingAnswer(group, zeros[:prompt], answer_of(int(size)), 1.0)
        for group, sizes in enumerate(np.clip(median * np.exp(logs), 2, 27648))
        for size in sizes
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("ranks", "parameters", "layers", "width"),
    [(32, 1.54e9, 28, 1536), (48, 7.07e9, 28, 3584), (64, 14e9, 48, 5120)],
    ids=["math-1.5b", "math-7b", "code-14b"],
)
def test_ranks_idle_for_under_4_percent_of_the_papers_recipes(seed, ranks, parameters, layers, width):
    def seconds_on_an_h100(unit):
        attention = sum(2 * layers * width * sample.answer.ids.size**2 for sample in unit)
        return 8 * parameters * packed_tokens(unit) / 430e12 + attention * (2 / 330e12 + 2.5 / 290e12)

    samples = long_tailed_samples(seed)
    shares = assign_to_ranks(samples, BUDGET, ranks, attention_break_even(parameters, layers, width))
    seconds = np.array([[sum(map(seconds_on_an_h100, micro)) for micro in share] for share in shares])
    assert 1 - seconds.mean(0).sum() / seconds.max(0).sum() < 0.04
    packed = [micro for share in shares for micro in share]
    assert max(sum(map(packed_tokens, micro)) for micro in packed) <= BUDGET
    assert sorted(id(sample) for micro in packed for unit in micro for sample in unit) == sorted(
        map(id, samples)
    )


def test_a_long_prompt_is_not_computed_again_for_the_sake_of_balance():
    shares = assign_to_ranks(long_tailed_samples(0, prompt=8000, median=200), BUDGET, ranks=4)
    assert sum(len(micro) for share in shares for micro in share) == 128


def test_a_model_that_cannot_pack_gets_one_answer_a_pass_and_like_lengths_a_round():
    samples = long_tailed_samples(0, groups=2)
    rounds = list(zip(*assign_to_ranks(samples, budget=0, ranks=5), strict=True))
    sizes = [[sample.answer.ids.size for unit in micro for sample in unit] for row in rounds for micro in row]
    assert sizes == [*sorted(([sample.answer.ids.size] for sample in samples), reverse=True), [], [], []]


CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(5))
def test_micro_batches_hold_each_answer_once_within_the_budget(tiny_model, seed):
    samples = samples_of(make_batch(tiny_model, [[0.0, 1.0] * 3] * 4, seed=seed))
    (packed,) = assign_to_ranks(samples, budget=64, ranks=1)
    assert sorted(id(sample) for micro in packed for unit in micro for sample in unit) == sorted(
        map(id, samples)
    )
    for micro in packed:
        assert len(Tokens(micro, CPU).pack.ids_T) == sum(map(packed_tokens, micro)) <= 64
    assert len(assign_to_ranks(samples, budget=10_000, ranks=1)[0]) == 1


@pytest.mark.parametrize("seed", range(5))
def test_ranks_get_balanced_tokens_and_equally_many_micro_batches(seed):
    chance = random.Random(seed)
    lengths = [min(int(40 * chance.paretovariate(1.2)), 900) for _ in range(256)]
    samples = [
        TrainingAnswer(
            index // 16,
            Answer.of([1] * 30, [0] * 30, [0] * 30, 0).ids,
            Answer.of([1] * n, [0] * n, [0] * n, 0),
            1.0,
        )
        for index, n in enumerate(lengths)
    ]
    shares = assign_to_ranks(samples, budget=1000, ranks=8)
    loads = [sum(packed_tokens(unit) for micro in share for unit in micro) for share in shares]
    assert max(loads) < 1.1 * min(loads) and len(set(map(len, shares))) == 1
    assert sorted(
        id(sample) for share in shares for micro in share for unit in micro for sample in unit
    ) == sorted(map(id, samples))
