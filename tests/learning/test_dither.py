"""In bf16 on a CPU, updates far below its spacing still reach the model that computes and is published."""

import pytest
import torch

from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.weights.tensors import whole
from tests.support.batches import learner_config, make_batch
from tests.support.models import make_model, plain_model
from tests.support.teams import on_ranks


def learner_for(model, dtype, ranks=ALONE, **train):
    return Learner(learner_config(model, **train).model_copy(update={"dtype": dtype}), model, False, ranks)


def master_weights(ranks, model, dtype):
    return [whole(weight.detach()) for weight in learner_for(model, dtype, ranks).pretrained.parameters()]


def matrices(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.dim() > 1])


def test_the_published_model_starts_the_same_and_then_moves_as_far_as_the_master_weights(tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    learner = learner_for(model, "bfloat16", lr=2e-6, weight_decay=0)
    before = matrices(learner.pretrained)
    learner.publish(tmp_path / "0", 0)
    original = matrices(plain_model(model))
    assert torch.equal(original, matrices(plain_model(tmp_path / "0")))
    learner.step(make_batch(model, [[1.0, 0.0, 0.0, 1.0]]))
    learner.publish(tmp_path / "1", 1)
    asked, moved = matrices(learner.pretrained) - before, matrices(plain_model(tmp_path / "1")) - original
    assert (moved @ asked / (asked @ asked)).item() == pytest.approx(1, abs=0.25)


@pytest.mark.slow
def test_a_small_lora_update_survives_being_merged(tmp_path):
    model, moved = make_model(tmp_path / "model", dtype=torch.bfloat16), {}
    for dtype in ("float32", "bfloat16"):
        torch.manual_seed(0)
        learner = learner_for(model, dtype, lora={"rank": 4}, lr=2e-5)
        learner.step(make_batch(model, [[1.0, 0.0, 0.0, 1.0]]))
        learner.publish(tmp_path / dtype, 1)
        moved[dtype] = matrices(plain_model(tmp_path / dtype)) - matrices(plain_model(model))
    asked = moved["float32"]
    assert (moved["bfloat16"] @ asked / (asked @ asked)).item() == pytest.approx(1, abs=0.25)


@pytest.mark.slow
def test_master_weights_do_not_depend_on_ranks(tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    sharded, _ = on_ranks(2, tmp_path, master_weights, model, "bfloat16")
    torch.testing.assert_close(sharded, master_weights(ALONE, model, "bfloat16"), atol=0, rtol=0)


@pytest.mark.parametrize(("saved", "dtype"), [(torch.float32, "bfloat16"), (torch.bfloat16, "float32")])
def test_other_master_weights_are_left_as_they_were_saved(tmp_path, saved, dtype):
    model = make_model(tmp_path, dtype=saved)
    assert torch.equal(matrices(learner_for(model, dtype).pretrained), matrices(plain_model(model)))
