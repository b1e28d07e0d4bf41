"""Choosing the trainer's fast kernels at start-up. Each is used only if it agrees with the plain way."""

from collections.abc import Callable

import torch
from torch.distributed.fsdp import FSDPModule

from areal_bus.config.schema import Config
from areal_bus.learning.layers import CompiledLayers, recompute_in_backward, shares_its_keys
from areal_bus.learning.lean import use_lean_layers
from areal_bus.learning.policy import Policy
from areal_bus.learning.sharding import drop_gathered_weights
from areal_bus.learning.tokens import Tokens, dummy_tokens
from areal_bus.models.experts import GROUPED, try_grouped_experts
from areal_bus.models.linear_attention import has_linear_attention

_TRIAL_TOKENS = 8192  # at most; the compiler tunes for the first size that it sees
_TRIAL_CONTEXT = 256


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_kernels(
    policy: Policy,
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    forward: Callable[[Tokens, Policy], object],
) -> list[str]:
    """Returns their names. Every rank takes part, and each decides for its own device.

    The comparisons run from hooks in a real forward pass, because only there are sharded weights whole.
    """

    @torch.no_grad()
    def forward_pass(size: int) -> None:
        forward(dummy_tokens(size, policy.model.ordinary_ids(_TRIAL_CONTEXT), device), policy)
        drop_gathered_weights(policy)

    model, on_gpu = policy.model, is_gpu(device)
    model.try_flash_attention(device, dtype)
    is_grouped = try_grouped_experts(model.pretrained, device, dtype)
    is_lean = not on_gpu and not isinstance(policy, FSDPModule) and use_lean_layers(model.pretrained, dtype)
    train, recomputes = config.train, config.recomputes_layers(on_gpu)
    recompute_in_backward(policy.tower_layers() if recomputes and model.vision.is_trained else [])
    policy.head.keeps_logits = on_gpu and not recomputes
    with policy.register_forward_pre_hook(lambda *_: policy.head.try_to_fuse(on_gpu and train.compile)):
        forward_pass(2)
    is_compiled = False
    # Linear attention loops over a pack's forks, and fla's kernels cannot be traced.
    compilable = [layer for layer in policy.layers() if not has_linear_attention(layer)]
    compilable = [layer for layer in compilable if not shares_its_keys(layer)]
    # Plain attention loops over a pack's sequences, so each pack would need compiling again. The condition
    # is the same on every rank, even one whose flash kernel was wrong, so that all run as many passes.
    if train.compile and model.fits_flash_attention(device, dtype) and compilable:
        size = max(min(train.micro_batch_tokens, _TRIAL_TOKENS), 2 * _TRIAL_CONTEXT)
        layers = CompiledLayers(compilable if model.flash_kernel else [], recomputes, dtype)
        is_compiled = layers.use_if_right(lambda: forward_pass(size))
    if recomputes:
        recompute_in_backward(
            [layer for layer in policy.layers() if not (is_compiled and layer in compilable)]
        )
    if on_gpu:
        torch.cuda.empty_cache()
    used = {"compiled layers": is_compiled, "lean layers": is_lean, "fused head": policy.head.fused}
    used[GROUPED] = is_grouped
    names = (model.flash_kernel, *model.linear_attention.kernel_names, *filter(used.get, used))
    return [name for name in names if name]
