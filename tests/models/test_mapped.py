"""A model that stays in its files until each rank reads its own rows."""

import pytest
import torch
from safetensors.torch import load_file

from areal_bus.models.loading import load_whole
from areal_bus.models.mapped import load_mapped, stored_rows
from tests.support import experts, zoo
from tests.support.models import edit_config, edit_tensors, make_model

QUICK = ("qwen2", "deepseek_v3", "qwen3_vl_moe")


def assert_same_as_loaded(folder, dtype):
    mapped, whole = load_mapped(folder), load_whole(folder, dtype=dtype, experts_implementation="eager")
    exact = dict(load_whole(folder, dtype=torch.float32).named_parameters())
    assert list(dict(mapped.named_parameters())) == list(exact)
    for name, weight in mapped.named_parameters():
        assert torch.equal(stored_rows(weight, slice(1, 3)).float(), exact[name][1:3]), name
    torch.testing.assert_close(dict(mapped.named_buffers()), dict(whole.named_buffers()), atol=0, rtol=0)
    with torch.no_grad():
        ids = torch.arange(3, 15)[None]
        torch.testing.assert_close(mapped(ids).logits, whole(ids).logits)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.families)
        for name in dict.fromkeys([*zoo.ZOO, *experts.FAMILIES])
    ],
)
def test_it_has_the_weights_and_the_logits_of_a_model_that_is_loaded_whole(tmp_path, name):
    assert_same_as_loaded(experts.checkpoint(name, tmp_path), torch.bfloat16)


def test_neither_the_config_nor_the_other_tensors_make_it_round_a_weight(tmp_path):
    folder, router = experts.checkpoint("qwen3_moe", tmp_path), "model.layers.0.mlp.gate.weight"
    edit_config(folder, dtype="float16")
    edit_tensors(folder, {router: torch.randn(load_file(folder / "model.safetensors")[router].shape)})
    assert_same_as_loaded(folder, torch.bfloat16)


def test_a_tied_head_that_is_stored_twice_stays_tied(tmp_path):
    folder = make_model(tmp_path, tie_word_embeddings=True)
    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"lm_head.weight": embeddings.clone()})
    model = load_mapped(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
