"""Which weights may be written, and when skipped updates mean that a run has diverged."""

import math

import pytest
import torch

from areal_bus.learning.divergence import Divergence, SkippedUpdates
from areal_bus.learning.finite import largest
from areal_bus.learning.learner import Learner
from areal_bus.records import Answer, Group, pack_ids
from tests.support.batches import learner_config, make_batch
from tests.support.teams import on_ranks


def after(steps, limit=3):
    """Each step is a word: x for a skipped update, and o for one that was made."""
    skipped = SkippedUpdates(limit)
    for step, updates in enumerate(steps.split(), 1):
        for update in updates:
            skipped.note(step, update == "x")
    return skipped


@pytest.mark.parametrize("steps", ["o x x", "x x o x x", "oooo xxxx", "xx xo xx"])
def test_a_short_streak_or_one_bad_batch_is_no_divergence(steps):
    after(steps).require_few()
    after(steps).require_an_update()


@pytest.mark.parametrize(
    ("steps", "version"), [("x x x", 0), ("o o x x x", 2), ("oo ox xx", 2), ("oo xx xx", 1)]
)
def test_a_streak_blames_the_weights_that_it_began_on(steps, version):
    with pytest.raises(Divergence) as caught:
        after(steps).require_few()
    assert caught.value.version == version and "updates in a row" in caught.value.reason


def test_a_run_that_never_made_an_update_does_not_finish():
    with pytest.raises(Divergence, match="all updates, from step 1 to step 2"):
        after("x x", limit=99).require_an_update()


def test_a_step_with_nothing_to_run_neither_ends_nor_lengthens_a_streak(tiny_model):
    answers = [Answer.of([4], [-1e30], [0], 1.0), Answer.of([5], [-1.0], [0], 0.0)]
    learner = Learner(learner_config(tiny_model), tiny_model, False)
    learner.step([Group(raw_prompt_ids=pack_ids([3]), answers=answers)], 1)
    learner.step([], 2)
    learner.step(make_batch(tiny_model, [[1.0, 1.0]]), 3)
    assert learner.skipped.count == 1
    learner.step(make_batch(tiny_model, [[1.0, 0.0]]), 4)
    assert learner.skipped.count == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("place", [0, 517, 99_999])
def test_one_bad_value_anywhere_is_found(device, place):
    tensors = [torch.ones(size, device=device) for size in (3, 0, 100_000, 5)]
    tensors[2][place] = -7.0
    assert largest(tensors) == 7
    tensors[2][place] = math.nan
    assert math.isnan(largest(tensors))


def fault_of(learner, with_optimizer=True):
    try:
        learner.require_sound(5, with_optimizer)
    except Divergence as found:
        assert found.version == 5
        return found.reason
    return None


@pytest.mark.parametrize(
    ("name", "value", "settings", "words"),
    [
        ("embed_tokens", math.nan, {}, "are not finite"),
        ("embed_tokens", -math.inf, {}, "are not finite"),
        ("embed_tokens", 3.4e38, {"dtype": "bfloat16"}, "are too large for bfloat16"),
        ("lora_", 1e20, {"lora": {"rank": 2}}, "are too large for float32"),
        ("proj", 1e30, {}, "give logprobs that are not finite"),
    ],
)
def test_weights_that_no_generator_could_use_are_refused(tiny_model, name, value, settings, words):
    config = learner_config(tiny_model, lora=settings.get("lora"))
    learner = Learner(
        config.model_copy(update={"dtype": settings.get("dtype", "float32")}), tiny_model, False
    )
    assert fault_of(learner) is None
    for weight in (weight for found, weight in learner.policy.trained().items() if name in found):
        weight.data[0] = value
    assert words in fault_of(learner)


def spoil_the_last_ranks_optimizer(ranks, model):
    learner = Learner(learner_config(model), model, False, ranks)
    if ranks.rank == ranks.count - 1:
        next(iter(learner.optimizer.state.values()))["exp_avg_sq"].to_local()[0, 0] = math.inf
    return fault_of(learner, with_optimizer=False), fault_of(learner)


@pytest.mark.slow
def test_every_rank_refuses_a_checkpoint_for_one_ranks_optimizer(tiny_model, tmp_path):
    reason = "the weights after step 5 have an optimizer state that is not finite."
    assert on_ranks(2, tmp_path, spoil_the_last_ranks_optimizer, tiny_model) == [(None, reason)] * 2


def test_progress_is_reported_at_each_layer_of_both_passes(tiny_model):
    reports = []
    learner = Learner(learner_config(tiny_model), tiny_model, False, on_progress=lambda: reports.append(1))
    reports.clear()
    learner.step(make_batch(tiny_model, [[1.0, 0.0]]))
    assert len(reports) == 2 * (len(learner.policy.layers()) + 1)
