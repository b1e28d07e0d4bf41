"""Tiny models with gated delta nets, whose states fade slowly enough that a wrong one shows."""

from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file

from areal_bus.models import linear_kernels
from tests.support import fake_fla
from tests.support.models import edit_tensors, make_model

LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
HYBRIDS = {"qwen3_5_text": {}, "qwen3_next": EXPERTS, "qwen3_5_moe_text": EXPERTS, "olmo_hybrid": {}}
FAST_KERNELS = ["fla's chunked delta rule", "fla's recurrent delta rule", "causal-conv1d"]


def hybrid_model(folder, kind="qwen3_5_text", seed=0, **shape):
    """As transformers draws them, most heads forget all within a token."""
    make_model(folder, kind, seed, **(LINEAR | LAYERS | HYBRIDS[kind] | shape))
    rates = {
        name: torch.linspace(-5, 1, len(tensor), dtype=tensor.dtype)
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.endswith(".A_log")
    }
    assert rates
    return edit_tensors(folder, rates)


@contextmanager
def fast_kernels_on_the_cpu():
    with (
        fake_fla.installed() as stand_in,
        mock.patch.object(linear_kernels, "has_fast_kernels", lambda _, dtype: dtype == torch.bfloat16),
    ):
        yield stand_in
