"""A whole pack's attention in one call of the variable-length flash kernel, on CUDA."""

import importlib.util
import inspect
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention.varlen import varlen_attn

from areal_bus.models import self_check
from areal_bus.models.attention import AttentionLayout, AttentionShape
from areal_bus.models.pack import Fork, Pack, Tree

OPERATOR = torch.ops.torch_attn._varlen_attn.default
_SHARES_KEY_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # older releases cannot
# Branches of unequal lengths after long and short trunks, which span several of the kernel's blocks.
_TRIAL: list[Tree | list[Fork]] = [
    Tree([0] * 150, [[0] * 3, [0] * 270, [0]]),
    [Fork(0, 0, [0] * 40), Fork(0, 1, [0] * 40), Fork(1, 30, [0] * 5)],
]
_TRIAL_WINDOW = 100


class Segments:
    """The kernel aligns each segment's last query with its last key, so a branch sees all before it."""

    def __init__(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device
    ) -> None:
        self._starts = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (query_lengths, key_lengths)
        ]
        self._most_queries, self._most_keys = max(query_lengths), max(key_lengths)

    def attend(
        self, query_THD: Tensor, key_SKD: Tensor, value_SKD: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """S counts all the keys of each segment, one segment after another."""
        if not _SHARES_KEY_HEADS:
            repeats = query_THD.shape[1] // key_SKD.shape[1]
            key_SKD, value_SKD = (tensor.repeat_interleave(repeats, 1) for tensor in (key_SKD, value_SKD))
        output_THD = varlen_attn(
            query_THD.contiguous(),
            key_SKD,
            value_SKD,
            self._starts[0],
            self._starts[1],
            self._most_queries,
            self._most_keys,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            **({"enable_gqa": True} if _SHARES_KEY_HEADS else {}),  # type: ignore[arg-type]
        )
        assert isinstance(output_THD, Tensor)
        return output_THD


class FlashLayout:
    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._segments = Segments(pack.query_lengths, pack.key_lengths, pack.ids_T.device)

    def attend(
        self, query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if not fits_heads(query_THD.shape[-1], value_TKD.shape[-1]):
            return self._pack.attend(query_THD, key_TKD, value_TKD, scale, window)
        key_SKD, value_SKD = (tensor.index_select(0, self._pack.visible_S) for tensor in (key_TKD, value_TKD))
        return self._segments.attend(query_THD, key_SKD, value_SKD, scale, window)


def fits_heads(key_size: int, value_size: int) -> bool:
    return key_size == value_size and key_size % 8 == 0 and key_size <= 256


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def has_flash_attention_3(device: torch.device) -> bool:
    is_installed = importlib.util.find_spec("flash_attn_interface") is not None
    return is_installed and torch.cuda.get_device_capability(device)[0] == 9


def choose_flash_kernel(
    shapes: Collection[AttentionShape], device: torch.device, dtype: torch.dtype
) -> str | None:
    """The fastest kernel that agrees with plain attention in fp32. It is left active in this process."""
    shapes = [shape for shape in shapes if fits_heads(shape.key_size, shape.value_size)]
    if not shapes or not has_flash_attention(device, dtype):
        return None
    pack = Pack(_TRIAL, device)
    tokens = len(pack.ids_T)
    expected = _trial(pack, tokens, shapes, device, torch.float32)
    fast = partial(_trial, FlashLayout(pack), tokens, shapes, device, dtype)

    def with_version_3() -> self_check.Results:
        torch_attention.activate_flash_attention_impl("FA3")
        return fast()

    if has_flash_attention_3(device):
        if self_check.agrees("FlashAttention 3", with_version_3, expected, self_check.tolerance(dtype)):
            return "FlashAttention 3"
        if torch_attention.current_flash_attention_impl():
            torch_attention.restore_flash_attention_impl()
    is_right = self_check.agrees("FlashAttention 2", fast, expected, self_check.tolerance(dtype))
    return "FlashAttention 2" if is_right else None


@torch.enable_grad()
def _trial(
    layout: AttentionLayout,
    tokens: int,
    shapes: Collection[AttentionShape],
    device: torch.device,
    dtype: torch.dtype,
) -> self_check.Results:
    results: list[Tensor] = []
    for heads, key_heads, size, _, scale, window in shapes:
        sizes = [(tokens, count, size) for count in (heads, key_heads, key_heads)]
        query, key, value = inputs = self_check.random_tensors(sizes, device, dtype)
        output = layout.attend(query, key, value, scale, window and min(window, _TRIAL_WINDOW))
        results += self_check.with_gradients(output, inputs)
    return results
