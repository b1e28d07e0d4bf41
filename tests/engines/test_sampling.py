"""Drawing a token from logits."""

import math

import pytest
import torch

from areal_bus.engines.protocol import NotFinite, Sampling, checked_scores
from areal_bus.engines.sampling import Generation, _draw, _truncate, sample


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_drawing_by_blocks_picks_the_token_that_one_running_sum_would(vocabulary):
    torch.manual_seed(0)
    logits = (4 * torch.randn(2000, vocabulary)).index_fill(1, torch.tensor([0, vocabulary - 1]), -math.inf)
    draws, probabilities = torch.rand(2000, 1, dtype=torch.float64), logits.softmax(-1)
    sums = probabilities.double().cumsum(-1)
    assert _draw(probabilities, draws)[0].equal(torch.searchsorted(sums, draws * sums[:, -1:], right=True))
    for edge in (0.0, 1 - 1e-16):
        assert probabilities.gather(1, _draw(probabilities, torch.full_like(draws, edge))[0]).min() > 0
    generations = [Generation((1,), Sampling(1, seed=seed)) for seed in range(2000)]
    sample(logits, generations, 0)
    ids, logprobs = (
        torch.tensor([getattr(generation.completion, name) for generation in generations])
        for name in ("ids", "logprobs")
    )
    torch.testing.assert_close(logprobs, logits.log_softmax(-1).gather(1, ids), atol=1e-5, rtol=0)


@pytest.mark.parametrize("sampling", [Sampling(9), Sampling(9, 0.0), Sampling(9, 0.5, top_p=0.5)])
def test_only_logits_that_give_no_distribution_end_their_answer(sampling):
    logits = torch.tensor([[0, 1, -math.inf], [0, 1, math.nan], [0, 1, math.inf], [-math.inf] * 3])
    generations = [Generation((1,), sampling) for _ in logits]
    sample(logits, generations, 0)
    assert [generation.has_diverged for generation in generations] == [False, True, True, True]
    assert [generation.finished for generation in generations] == [False, True, True, True]


def test_top_p_keeps_what_a_sort_of_the_whole_vocabulary_would():
    torch.manual_seed(0)
    probabilities = (torch.randn(90, 5000) * torch.linspace(0.1, 8, 90)[:, None]).softmax(-1)
    top_p = torch.tensor([0.5, 0.95, 1.0] * 30, dtype=torch.float64)[:, None]
    ordered = probabilities.sort(descending=True).values
    is_kept = (ordered.double().cumsum(-1) - ordered < top_p) | (top_p == 1)
    truncated = probabilities.clone()
    sizes = _truncate(truncated, top_p)
    assert sizes.equal(is_kept.sum(-1))
    assert set(torch.bucketize(sizes, torch.tensor([1, 64, 2048, 4999])).tolist()) == {0, 1, 2, 3, 4}
    assert truncated.sort(descending=True).values.equal(ordered * is_kept)
    assert ((truncated == probabilities) | (truncated == 0)).all()


def test_a_masked_token_may_score_minus_infinity():
    assert checked_scores([-1.0, -math.inf], 3) == [-1.0, -math.inf]
    with pytest.raises(NotFinite, match="version 3"):
        checked_scores([-1.0, math.nan], 3)
