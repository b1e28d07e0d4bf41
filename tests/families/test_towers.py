"""Multimodal checkpoints that lack a tower, and runs that loaded such a model by another class."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from areal_bus.errors import UserError
from areal_bus.learning import checkpoints
from areal_bus.learning.ranks import ALONE
from areal_bus.models.loading import load_empty
from areal_bus.models.source import tensor_shapes
from areal_bus.models.towers import tower_parameters, towers, why_no_images
from areal_bus.weights.tensors import load_into
from tests.families.plain import any_batch, learner_for
from tests.support.models import edit_tensors
from tests.support.zoo import checkpoint


def without(folder, part):
    return edit_tensors(folder, {name: None for name in tensor_shapes(folder) if part in name})


def test_the_towers_are_all_that_is_not_the_decoder_or_the_head(tmp_path):
    model = load_empty(checkpoint("gemma3_vlm", tmp_path / "gemma"))
    assert list(towers(model)) == ["model.vision_tower", "model.multi_modal_projector"]
    others = dict(model.named_parameters()).keys() - tower_parameters(model).keys()
    assert others == {name for name, _ in model.get_decoder().named_parameters("model.language_model")}
    assert not why_no_images(model)
    text = load_empty(checkpoint("llama", tmp_path / "llama"))
    assert not towers(text) and "reads only text" in why_no_images(text)


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("gemma3_vlm", "vision_tower"),
        ("qwen2_5_vl", "visual.blocks.1."),
        *(
            pytest.param(family, part, marks=pytest.mark.families)
            for family, part in [
                ("qwen3_5", "visual"),
                ("qwen3_vl", "visual"),
                ("mistral3", "vision_tower"),
                ("gemma4_vlm", "vision"),
                ("smolvlm", "vision_model"),
            ]
        ),
    ],
)
def test_a_model_with_no_whole_tower_trains_on_text_and_nothing_is_made_up(tmp_path, family, part):
    base = without(checkpoint(family, tmp_path / "base"), part)
    learner = learner_for(base, lr=0.01)
    assert "lacks tensors of" in why_no_images(learner.pretrained)
    learner.step(any_batch(tmp_path))
    learner.publish(tmp_path / "1", 1)
    assert tensor_shapes(tmp_path / "1") == tensor_shapes(base)
    load_into(other := learner_for(base).pretrained, tmp_path / "1")
    torch.testing.assert_close(other.state_dict(), learner.pretrained.state_dict(), atol=0, rtol=0)


def test_a_text_model_under_its_own_names_trains_beside_a_multimodal_config(tmp_path):
    base = without(checkpoint("qwen3_5", tmp_path / "base"), "visual")
    stored = load_file(base / "model.safetensors")
    shorter = {name.replace("language_model.", ""): tensor for name, tensor in stored.items()}
    edit_tensors(base, dict.fromkeys(stored) | shorter)
    learner = learner_for(base)
    assert "lacks tensors of" in why_no_images(learner.pretrained)
    learner.write_final(tmp_path / "final")
    assert tensor_shapes(tmp_path / "final") == tensor_shapes(base)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl"])
def test_a_multimodal_model_that_lacks_a_text_tensor_is_refused(tmp_path, family):
    with pytest.raises(UserError, match=r"lack .*layers\.3\.mlp\.up_proj"):
        load_empty(without(checkpoint(family, tmp_path / "base"), "layers.3.mlp.up_proj"))


@pytest.mark.parametrize("rank", [None, 2], ids=["all", "lora"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3_vlm"])
def test_a_checkpoint_of_the_class_that_was_loaded_before_resumes(tmp_path, family, rank):
    """That was only the text model of Qwen3.5, and all of Gemma 3, with its tower in the optimizer."""
    base = checkpoint(family, tmp_path / "base")
    earlier = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if rank:
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="all-linear"), earlier)
    saved = {name: weight for name, weight in earlier.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(saved.values(), lr=0.1)
    for weight in saved.values():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    checkpoints.write(checkpoints.state_of(saved, optimizer), tmp_path / "1", 1, ALONE)

    learner = learner_for(base, lora={"rank": rank})
    learner.restore(tmp_path / "1")
    towers_before = tower_parameters(earlier)
    expected = [weight for name, weight in saved.items() if name not in towers_before]
    resumed = learner.policy.trained()
    assert resumed.keys() != saved.keys()
    for weight, before in zip(resumed.values(), expected, strict=True):
        assert torch.equal(weight, before)
        torch.testing.assert_close(learner.optimizer.state[weight], optimizer.state[before], atol=0, rtol=0)
