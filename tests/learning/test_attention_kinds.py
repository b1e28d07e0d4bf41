"""Whole models with layers that the flash kernel cannot take as they are, on each trainer's path."""

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from tests.support.batches import learner_config, make_batch, trainable_copy
from tests.support.bf16 import (
    REWARDS,
    ROUNDING,
    WINDOWS,
    bf16_learner,
    gradient_of,
    plain_gradient,
    relative_error,
)
from tests.support.fake_cuda import steps_on_fake_cuda
from tests.support.families import kernels_in
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu
from tests.support.models import make_model
from tests.support.teams import on_ranks

TWO_KINDS = {"sliding_window": 8, "layer_types": WINDOWS["layer_types"][:2]}
GEMMA_4 = {"global_head_dim": 264, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 2}
GEMMA_4 |= {"layer_types": TWO_KINDS["layer_types"] * 3}  # two alone, two that share, and two that borrow
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
# Each token takes every expert, or rounding would send some tokens to other experts than fp32 does.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LINEAR = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR |= {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]}
LINEAR |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "initializer_range": 0.05}
MODELS = {
    "sinks": ("gpt_oss", TWO_KINDS | EXPERTS),
    "linear attention": ("qwen3_next", LINEAR),
    "soft cap": ("gemma2", TWO_KINDS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32}),
    "wide heads and shared keys": ("gemma4_text", TWO_KINDS | GEMMA_4 | {"num_hidden_layers": 6}),
    "smaller values": (
        "deepseek_v3",
        LATENT | {"v_head_dim": 16, "head_dim": None, "num_key_value_heads": 2},
    ),
}


def model_for(folder, name):
    kind, shape = MODELS[name]
    model = trainable_copy(make_model(folder / "model", kind, **shape))
    with torch.no_grad():
        for tensor, weight in model.named_parameters():
            if tensor.endswith("sinks"):
                weight.normal_()
            if tensor.endswith("q_norm.weight"):  # or Gemma 4's unscaled scores would magnify all rounding
                weight.fill_(0.06)
    model.save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("recomputes", [False, True])
def test_every_weight_gets_plain_transformers_gradient_in_a_pack(tmp_path, name, recomputes):
    model = model_for(tmp_path, name)
    config = learner_config(model, lr=0.0, max_grad_norm=1e9, activation_checkpointing=recomputes)
    learner, batch = Learner(config, model, on_gpu=False), make_batch(model, REWARDS)
    assert learner.policy.model.packs
    learner.step(batch)
    weights = dict(learner.pretrained.named_parameters())
    expected = plain_gradient(model, batch).split([weight.numel() for weight in weights.values()])
    for (tensor, weight), plain in zip(weights.items(), expected, strict=True):
        torch.testing.assert_close(
            weight.grad.flatten(), plain, atol=2e-6, rtol=1e-3, msg=f"{tensor}: {{}}".format
        )
        assert weight.grad.any() or not tensor.endswith("sinks")


def step_in_bf16(model, batch, **settings):
    with capture_logs() as logs:
        learner = bf16_learner(model, logits_chunk_tokens=512, **settings)
    with torch.compiler.set_stance("fail_on_recompile"):
        learner.step(batch)
    return learner.kernels, kernels_in(logs, "warning"), gradient_of(learner.pretrained), logs


def step_with_stand_ins(ranks, model, batch):
    with gpu_kernels_on_the_cpu():
        return step_in_bf16(model, batch, ranks=ranks)


def assert_compiled_and_right(result, name, model, batch):
    kernels, warnings, gradient, logs = result
    assert not warnings and "compiled layers" in kernels, [line.get("error") for line in logs]
    assert kernels[0].startswith("blockwise attention" if name == "soft cap" else "FlashAttention")
    assert relative_error(gradient, plain_gradient(model, batch)) < ROUNDING


@pytest.mark.families
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled_layers_train_it_alone_and_sharded(tmp_path, name, ranks):
    model = model_for(tmp_path, name)
    batch = make_batch(model, REWARDS)
    if ranks == 1:
        results = [step_with_stand_ins(ALONE, model, batch)]
    else:
        results = on_ranks(ranks, tmp_path, step_with_stand_ins, model, batch)
    for result in results:
        assert_compiled_and_right(result, name, model, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_trains_it_with_compiled_layers(tmp_path, name):
    torch.compiler.reset()
    model = model_for(tmp_path, name)
    batch = make_batch(model, REWARDS)
    assert_compiled_and_right(step_in_bf16(model, batch, on_gpu=True), name, model, batch)


@pytest.mark.families
@pytest.mark.programs("g++")
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="only a CPU build of torch can take a fake CUDA")
@pytest.mark.parametrize("name", ["sinks", "soft cap", "linear attention"])
def test_a_step_has_the_right_devices_and_types_on_cuda(tmp_path, name):
    for kernels, operators in steps_on_fake_cuda(tmp_path, model_for(tmp_path, name), [(1, {}), (3, {})]):
        assert kernels[0] == ("blockwise attention" if name == "soft cap" else "FlashAttention 2")
        assert "compiled layers" in kernels
        assert ("varlen_attn_backward cuda bfloat16" in operators) == (name != "soft cap")
        assert ("grouped_mm cuda bfloat16" in operators) == (name != "soft cap")
