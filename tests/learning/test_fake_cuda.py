"""The learner's CUDA branches, with no GPU: devices, types and shapes."""

import pytest
import torch

from tests.support.fake_cuda import steps_on_fake_cuda

IN_EVERY_STEP = {
    "mm cuda bfloat16",
    "addmm cuda bfloat16",
    "varlen_attn cuda bfloat16",
    "varlen_attn_backward cuda bfloat16",
    "fused_adamw cuda float32",
}
BETWEEN_RANKS = {"allgather_base cuda bfloat16", "reduce_scatter_base cuda float32"}


@pytest.mark.programs("g++")
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="only a CPU build of torch can take a fake CUDA")
def test_a_step_on_cuda_multiplies_in_bf16_and_updates_in_fp32_alone_and_sharded(tmp_path, tiny_model):
    with_every_pass = {"algorithm": {"preset": "areal", "kl_penalty": 0.1, "entropy_bonus": 0.01}}
    alone, sharded = steps_on_fake_cuda(tmp_path, tiny_model, [(1, {"compile": False}), (3, with_every_pass)])
    assert alone == [["FlashAttention 2", "fused head"], sorted(IN_EVERY_STEP)]
    assert sharded[0] == ["FlashAttention 2", "compiled layers", "fused head"]
    assert sharded[1] == sorted(IN_EVERY_STEP | BETWEEN_RANKS)
