"""LoRA holds one frozen copy in the run's precision, and publishes adapters that are right for their base."""

import json

import pytest
import torch
from safetensors.torch import load_file

from areal_bus import UserError
from areal_bus.config.images import ImagesConfig
from areal_bus.learning.learner import Learner
from areal_bus.learning.lora import Lora
from areal_bus.learning.ranks import ALONE
from areal_bus.learning.tokens import Tokens
from areal_bus.models.loading import load_empty
from areal_bus.models.source import find_model
from areal_bus.models.towers import outside_towers
from areal_bus.weights.tensors import whole
from tests.support.adapters import base_model, make_adapter, own_assets_cache, peft_model  # noqa: F401
from tests.support.batches import learner_config, make_batch, samples_of
from tests.support.models import make_model, plain_logprobs
from tests.support.teams import on_ranks
from tests.support.zoo import ZOO, checkpoint

REWARDS, KL = [[0.0, 1.0, 0.5]], {"average": "token", "kl_penalty": 0.5}
PROMPT, IDS = [5, 6, 7], list(range(8, 30))
ADAPTER = {"rank": 4, "publish": "adapter"}
USUAL = ("deepseek_v3", "qwen3_5_moe")


def learner_for(model, lora, dtype="float32", ranks=ALONE, **settings):
    config = learner_config(model, lora=lora, **{"lr": 1e-2} | settings).model_copy(update={"dtype": dtype})
    return Learner(config, find_model(str(model)), False, ranks)


def assert_alike(*models, atol=1e-4):
    first, *others = (plain_logprobs(model, PROMPT, IDS).detach() for model in models)
    for other in others:
        torch.testing.assert_close(other, first, atol=atol, rtol=0)


def assert_computes_as(learner, model, tiny_model, atol=1e-4):
    """Returns the tokens, with the KL reference's logprobs."""
    sample = samples_of(make_batch(tiny_model, REWARDS))[0]
    tokens = Tokens([[sample]], torch.device("cpu"))
    learner._run_proximal_passes([[tokens]])
    expected = plain_logprobs(model, sample.prompt_ids, sample.answer.ids)
    torch.testing.assert_close(learner.forward(tokens).logprobs_N, expected, atol=atol, rtol=0)
    return sample, tokens


def test_frozen_weights_are_held_once_in_the_runs_precision_even_with_a_kl_penalty(tiny_model):
    learner = learner_for(tiny_model, ADAPTER, "bfloat16", algorithm=KL, activation_checkpointing=False)
    frozen = [weight for weight in learner.pretrained.parameters() if not weight.requires_grad]
    assert {weight.dtype for weight in frozen} == {torch.bfloat16} and learner._reference is None
    shapes, kept = {weight.shape for weight in frozen if weight.dim() == 2}, set()

    def note(tensor):
        if tensor.shape in shapes or tensor.shape[::-1] in shapes:
            kept.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        first, second = (learner.step(make_batch(tiny_model, REWARDS)) for _ in range(2))
    assert kept and kept <= {weight.data_ptr() for weight in frozen}
    assert first["grad_norm"] > 0 and second["kl"] > 0
    states = [(weight, *state.values()) for weight, state in learner.optimizer.state.items()]
    assert {tensor.dtype for state in states for tensor in state} == {torch.float32}


def test_the_matrices_start_as_pefts_so_that_an_earlier_releases_run_replays(tiny_model):
    import peft

    ours, theirs = learner_for(tiny_model, {"rank": 4}), base_model(tiny_model)
    torch.manual_seed(ours._config.seed)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules="all-linear"), theirs)
    trained = {name: weight for name, weight in theirs.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(ours.policy.trained(), trained, atol=0, rtol=0)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in USUAL else pytest.mark.families) for name in ZOO]
)
def test_a_rank_alone_trains_a_family_and_peft_loads_its_versions(tmp_path, tiny_model, family):
    model = checkpoint(family, tmp_path / "model")
    learner = learner_for(model, ADAPTER, algorithm=KL)
    learner.step(make_batch(tiny_model, REWARDS))
    learner.publish(tmp_path / "1", 1)
    learner.write_final(tmp_path / "final")
    adapted = peft_model(tmp_path / "1")
    assert_alike(adapted, base_model(tmp_path / "final"), peft_model(tmp_path / "final/adapter"), atol=1e-3)
    sample, tokens = assert_computes_as(learner, adapted, tiny_model, atol=1e-3)
    initial = plain_logprobs(base_model(model), sample.prompt_ids, sample.answer.ids)
    torch.testing.assert_close(tokens.reference_N, initial, atol=1e-3, rtol=0)
    assert (learner.forward(tokens).logprobs_N - initial).abs().max() > 0.05
    trained = learner.policy.trained()
    assert len(trained) == sum("lora_" in name for name, _ in adapted.named_parameters())
    assert outside_towers(learner.pretrained, trained) == list(trained)
    assert all(weight.any() for weight in trained.values())
    assert (
        load_file(tmp_path / "final/model.safetensors").keys()
        == load_file(model / "model.safetensors").keys()
    )


@pytest.mark.parametrize(
    ("family", "target", "words"),
    [
        ("qwen3_moe", "gate_proj", "Routed experts are not adapted. Choose from q_proj"),
        ("qwen3_moe", "lm_head", "lm_head cannot be adapted"),
        ("qwen3_vl", "qkv", "images.train_tower"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_explained(tmp_path, family, target, words):
    model = checkpoint(family, tmp_path)
    config = learner_config(model, lora={"rank": 2, "targets": ["q_proj", target]})
    with pytest.raises(UserError, match=words):
        Lora(load_empty(model), config, model, torch.float32)


def test_a_tower_that_is_trained_is_adapted(tmp_path):
    model, images = checkpoint("qwen3_vl", tmp_path), ImagesConfig(train_tower=True)
    config = learner_config(model, lora={"rank": 2}).model_copy(update={"images": images})
    Lora(empty := load_empty(model), config, model, torch.float32)
    trained = [name for name, weight in empty.named_parameters() if weight.requires_grad]
    assert all(".lora_" in name for name in trained) and any(".visual." in name for name in trained)


def test_lora_goes_on_from_an_adapter_which_is_its_kl_reference(tmp_path, tiny_model):
    start = make_adapter(
        tmp_path / "start", tiny_model, r=2, use_rslora=True, target_modules=["q_proj", "up_proj"]
    )
    (start / "chat_template.jinja").write_text("its own")
    learner = learner_for(start, ADAPTER, algorithm=KL)
    learner.publish(tmp_path / "0", 0)
    assert_alike(peft_model(start), peft_model(tmp_path / "0"))
    learner.step(make_batch(tiny_model, REWARDS))
    learner.publish(tmp_path / "1", 1)
    learner.write_final(tmp_path / "final")
    settings = json.loads((tmp_path / "1/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"]) == (str(tiny_model), 4)
    assert_alike(peft_model(tmp_path / "1"), base_model(tmp_path / "final"))
    sample, tokens = assert_computes_as(learner, peft_model(tmp_path / "1"), tiny_model)
    initial = plain_logprobs(peft_model(start), sample.prompt_ids, sample.answer.ids)
    torch.testing.assert_close(tokens.reference_N, initial, atol=1e-4, rtol=0)
    for written in ("1", "final"):
        assert (find_model(str(tmp_path / written)) / "chat_template.jinja").read_text() == "its own"
    with pytest.raises(UserError, match=r"its rank is 2\. Set lora\.rank"):
        learner_for(start, {"rank": 1})
    with pytest.raises(UserError, match=r"Add up_proj to lora\.targets"):
        learner_for(start, {"rank": 2, "targets": "q_proj"})


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_full_training_starts_from_an_adapter_merged_in(tmp_path, tiny_model, kind):
    shape = {"num_key_value_heads": None, "head_dim": None} if kind == "gpt2" else {}
    base = make_model(tmp_path / "base", kind, **shape)
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 1}} if kind == "llama" else {}
    start = make_adapter(tmp_path / "start", base, fan_in_fan_out=kind == "gpt2", **patterns)
    learner = learner_for(start, None, algorithm=KL)
    learner.publish(tmp_path / "0", 0)
    assert_alike(peft_model(start), base_model(tmp_path / "0"))
    _, tokens = assert_computes_as(learner, peft_model(start), tiny_model)
    torch.testing.assert_close(tokens.reference_N, learner.forward(tokens).logprobs_N)


def start_and_step(ranks, start, batch, folder):
    masters = [
        whole(weight.detach())
        for weight in learner_for(start, None, "bfloat16", ranks).pretrained.parameters()
    ]
    narrow = learner_for(start, ADAPTER, "bfloat16", ranks)
    types = {(weight.requires_grad, weight.dtype) for weight in narrow.pretrained.parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}
    assert narrow.step(batch)["grad_norm"] > 0
    learner = learner_for(start, ADAPTER, ranks=ranks, algorithm=KL, eps=1e-2)
    metrics = [learner.step(batch) for _ in range(2)]
    learner.publish(folder / str(ranks.count), 2)
    return masters, metrics[-1]


@pytest.mark.slow
def test_adapters_do_not_depend_on_ranks(tmp_path, tiny_model):
    start = make_adapter(tmp_path / "start", make_model(tmp_path / "base", dtype=torch.bfloat16))
    arguments = start, make_batch(tiny_model, REWARDS * 2), tmp_path
    one, two = start_and_step(ALONE, *arguments), on_ranks(2, tmp_path, start_and_step, *arguments)[0]
    torch.testing.assert_close(two[0], one[0], atol=1e-7, rtol=0)
    assert two[1] == pytest.approx(one[1], abs=1e-4)
    alone, sharded = (load_file(tmp_path / f"{count}/adapter_model.safetensors") for count in (1, 2))
    torch.testing.assert_close(sharded, alone, atol=1e-5, rtol=0)


def test_a_merged_bf16_version_starts_as_the_model(tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    learner_for(model, {"rank": 2}, "bfloat16").publish(tmp_path / "0", 0)
    published, original = (load_file(folder / "model.safetensors") for folder in (tmp_path / "0", model))
    torch.testing.assert_close(published, original, atol=0, rtol=0)
