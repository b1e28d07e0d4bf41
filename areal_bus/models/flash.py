"""A whole pack's attention in one call of the variable-length flash kernel, on CUDA."""

import importlib.util
import inspect
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from areal_bus.models import blockwise, self_check
from areal_bus.models.attention import AttentionShape, padded_heads
from areal_bus.models.pack import Fork, Pack, Tree
from areal_bus.models.visibility import Visibility

OPERATOR = torch.ops.torch_attn._varlen_attn.default
_SHARES_KEY_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # older releases cannot
# Branches of unequal lengths after long and short trunks, which span several of the kernel's blocks.
_TRIAL: list[Tree | list[Fork]] = [
    Tree([0] * 150, [[0] * 3, [0] * 270, [0]]),
    [Fork(0, 0, [0] * 40), Fork(0, 1, [0] * 40), Fork(1, 30, [0] * 5)],
]
_TRIAL_WINDOW, _TRIAL_CAP, _TRIAL_SINK, _TRIAL_TILE, _TRIAL_BLOCK = 100, 2.0, 4.0, 96, (20, 140)
_BLOCKWISE = "blockwise attention"


class Segments:
    """The kernel aligns each segment's last query with its last key, so a branch sees all before it."""

    def __init__(
        self,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        device: torch.device,
        visibility: Visibility | None = None,
    ) -> None:
        self._starts = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (query_lengths, key_lengths)
        ]
        self._most_queries, self._most_keys = max(query_lengths), max(key_lengths)
        self._visibility = visibility or Visibility(query_lengths, key_lengths)

    def attend(
        self,
        query_THD: Tensor,
        key_UKD: Tensor,
        value_UKD: Tensor,
        scale: float | None,
        window: int | None,
        soft_cap: float | None = None,
        sinks_H: Tensor | None = None,
        visible_S: Tensor | None = None,
    ) -> Tensor:
        """S counts all the keys of each segment, one segment after another: the U, or those in `visible_S`.

        What the flash kernel cannot do is done blockwise: a whole layer, or the tokens that see ahead.
        """
        visibility, options = self._visibility, (scale, window, soft_cap, sinks_H)

        def tiled(query_QHD: Tensor, places_Q3: Tensor) -> Tensor:
            return blockwise.attention(query_QHD, key_UKD, value_UKD, visible_S, places_Q3, *options)

        if soft_cap or not fits_heads(key_UKD.shape[-1], value_UKD.shape[-1]):
            return tiled(query_THD, visibility.places(window))
        key_SKD, value_SKD = key_UKD, value_UKD
        if visible_S is not None:
            key_SKD, value_SKD = key_UKD.index_select(0, visible_S), value_UKD.index_select(0, visible_S)
        output_THD = self._flash(query_THD, key_SKD, value_SKD, scale, window, sinks_H)
        if (ahead := visibility.looking_ahead(window)) is None:
            return output_THD
        rows_B, places_B3 = ahead[0].to(query_THD.device), ahead[1]
        return output_THD.index_copy(0, rows_B, tiled(query_THD.index_select(0, rows_B), places_B3))

    def _flash(
        self,
        query_THD: Tensor,
        key_SKD: Tensor,
        value_SKD: Tensor,
        scale: float | None,
        window: int | None,
        sinks_H: Tensor | None,
    ) -> Tensor:
        if not _SHARES_KEY_HEADS:
            repeats = query_THD.shape[1] // key_SKD.shape[1]
            key_SKD, value_SKD = (tensor.repeat_interleave(repeats, 1) for tensor in (key_SKD, value_SKD))
        inputs = padded_heads(query_THD.contiguous(), key_SKD, value_SKD)
        if scale is None and inputs[0].shape[2] != query_THD.shape[2]:
            scale = int(query_THD.shape[2]) ** -0.5
        bounds = *self._starts, self._most_queries, self._most_keys
        left = window - 1 if window else -1
        output_THD: Tensor = (
            _varlen(*inputs, *bounds, scale=scale, window_size=(left, 0))
            if sinks_H is None
            else _WithSinks.apply(sinks_H, *inputs, *bounds, scale, left)  # type: ignore[no-untyped-call]
        )
        return output_THD[:, :, : value_SKD.shape[2]]


def _varlen(*arguments: Any, **options: Any) -> Any:
    if _SHARES_KEY_HEADS:
        options["enable_gqa"] = True
    return varlen_attn(*arguments, **options)


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, whose log the kernel returns.

    torch drops any gradient of that log, so scaling the output by it would train wrongly. Instead the
    kernel's backward pass gets the output and the log with the sink in them, which gives the true weights.
    """

    @staticmethod
    def forward(context: Any, sinks_H: Tensor, *arguments: Any) -> Tensor:
        *inputs, most_queries, most_keys, scale, left = arguments
        options = {"scale": scale, "window_size": (left, 0), "return_aux": AuxRequest(lse=True)}
        output_THD, log_sum_HT = _varlen(*inputs, most_queries, most_keys, **options)
        with_sink_HT = torch.logaddexp(log_sum_HT, sinks_H.float()[:, None])
        scaled_THD: Tensor = (output_THD * (log_sum_HT - with_sink_HT).exp().T[:, :, None]).to(
            output_THD.dtype
        )
        context.save_for_backward(sinks_H, scaled_THD, with_sink_HT, *inputs)
        context.options = most_queries, most_keys, scale, left
        return scaled_THD

    @staticmethod
    def backward(context: Any, gradient_THD: Tensor) -> tuple[Tensor | None, ...]:
        sinks_H, output_THD, log_sum_HT, *inputs, query_starts, key_starts = context.saved_tensors
        most_queries, most_keys, scale, left = context.options
        no_dropout = query_starts.new_zeros(2, dtype=torch.uint64)
        to_inputs = torch.ops.torch_attn._varlen_attn_backward(
            *(gradient_THD.contiguous(), *inputs, output_THD, log_sum_HT),
            *(query_starts, key_starts, most_queries, most_keys, left < 0, no_dropout, scale, [left, 0]),
        )
        mean_HT = (gradient_THD.float() * output_THD).sum(2).T
        to_sinks_H = -((sinks_H.float()[:, None] - log_sum_HT).exp() * mean_HT).sum(1)
        return to_sinks_H.to(sinks_H.dtype), *to_inputs, *[None] * 6


class FlashLayout:
    def __init__(self, pack: Pack) -> None:
        self._pack, self.recurrence = pack, pack.recurrence
        self._segments = Segments(pack.query_lengths, pack.key_lengths, pack.ids_T.device, pack.visibility)

    def attend(
        self,
        query_THD: Tensor,
        key_TKD: Tensor,
        value_TKD: Tensor,
        scale: float | None,
        window: int | None,
        soft_cap: float | None = None,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        options = scale, window, soft_cap, sinks_H, self._pack.visible_S
        return self._segments.attend(query_THD, key_TKD, value_TKD, *options)


def fits_heads(key_size: int, value_size: int) -> bool:
    return max(key_size, value_size) <= 256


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
    """The fastest kernel that agrees with plain attention in fp32. It is left active in this process.

    The blockwise kernel, which every layout may call, is checked first.
    """
    _check_blockwise(shapes, device, dtype)
    if not shapes or not has_flash_attention(device, dtype):
        return None
    shapes = [
        shape for shape in shapes if fits_heads(shape.key_size, shape.value_size) and not shape.soft_cap
    ]
    if not shapes:
        return _BLOCKWISE if blockwise.is_sound else None
    pack = Pack(_TRIAL, device)
    tokens = len(pack.ids_T)
    expected = _trial(pack.attend, tokens, shapes, device, torch.float32)
    fast = partial(_trial, FlashLayout(pack).attend, tokens, shapes, device, dtype)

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


def _check_blockwise(shapes: Collection[AttentionShape], device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu":  # where other layers never call it
        shapes = [shape for shape in shapes if shape.window or shape.soft_cap or shape.has_sinks]
    if not shapes or not blockwise.is_sound:
        return
    pack = Pack(_TRIAL, device)
    pack.visibility.open_blocks([_TRIAL_BLOCK], in_full_layers=True)
    places_T3, visible_S = pack.visibility.places(None), pack.visible_S

    def plain(query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, *options: Any) -> Tensor:
        key_SKD, value_SKD = key_TKD.index_select(0, visible_S), value_TKD.index_select(0, visible_S)
        return blockwise.plain_attention(query_THD, key_SKD, value_SKD, places_T3, *options)

    def tiled(query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, *options: Any) -> Tensor:
        options = *options, _TRIAL_TILE
        return blockwise.attention(query_THD, key_TKD, value_TKD, visible_S, places_T3, *options)

    expected = _trial(plain, len(places_T3), shapes, device, torch.float32)
    fast = partial(_trial, tiled, len(places_T3), shapes, device, dtype)
    blockwise.is_sound = self_check.agrees(_BLOCKWISE, fast, expected, self_check.tolerance(dtype))


@torch.enable_grad()
def _trial(
    attend: Callable[..., Tensor],
    tokens: int,
    shapes: Collection[AttentionShape],
    device: torch.device,
    dtype: torch.dtype,
) -> self_check.Results:
    results: list[Tensor] = []
    for heads, key_heads, key_size, value_size, scale, window, soft_cap, has_sinks in shapes:
        sizes = [(tokens, heads, key_size), (tokens, key_heads, key_size), (tokens, key_heads, value_size)]
        inputs = self_check.random_tensors([*sizes, *[(heads,)] * has_sinks], device, dtype)
        # A real window, cap or sink might make no difference to so few tokens and such small scores.
        window, soft_cap = window and min(window, _TRIAL_WINDOW), soft_cap and min(soft_cap, _TRIAL_CAP)
        sinks_H = inputs[3].float() + _TRIAL_SINK if has_sinks else None
        results += self_check.with_gradients(attend(*inputs[:3], scale, window, soft_cap, sinks_H), inputs)
    return results
