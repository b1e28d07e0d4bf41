"""Attention that the caller lays out, for any model that uses transformers' attention interface.

The model sees one row of tokens, with no mask and no cache. An `AttentionLayout`, passed as a keyword,
decides which tokens attend to which. So no mask can be misread, and none is quadratic in the row's length.
"""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from areal_bus.models import blockwise
from areal_bus.models.visibility import Visibility

IMPLEMENTATION = "areal_bus"
_LARGEST_MASK = 1 << 20


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    scale: float | None
    window: int | None
    soft_cap: float | None = None
    has_sinks: bool = False


class AttentionLayout(Protocol):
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
        """T tokens, H query heads, K key heads, D per head. Returns THD. Called once per layer, in order.

        `soft_cap` bounds the scores with a tanh. A sink is a score that takes weight and has no value.
        """


def causal_attention(
    query_QHD: Tensor, key_SKD: Tensor, value_SKD: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """The Q queries belong to the last Q of one sequence's S tokens."""
    queries, keys = len(query_QHD), len(key_SKD)
    before = keys - queries
    has_small_mask = queries * keys <= _LARGEST_MASK
    if (window and keys > window) or (before > queries and not (query_QHD.is_cpu or has_small_mask)):
        places_Q3 = Visibility([queries], [keys]).causal_T3
        return blockwise.attention(query_QHD, key_SKD, value_SKD, None, places_Q3, scale, window)
    if query_QHD.is_cpu and before > queries:
        # With the queries reversed, each row of the mask is the one above it moved along by one. So the mask
        # is a view of one vector and takes linear memory. CUDA's kernel would copy it, to align its rows.
        is_hidden_L = torch.arange(keys + queries - 1) >= keys
        mask_L = query_QHD.new_zeros(len(is_hidden_L)).masked_fill_(is_hidden_L, -torch.inf)
        return _attend(query_QHD.flip(0), key_SKD, value_SKD, mask_L.unfold(0, keys, 1), scale).flip(0)
    if not before:
        return _attend(query_QHD, key_SKD, value_SKD, None, scale)
    if has_small_mask:
        positions_S = torch.arange(keys, device=key_SKD.device)
        return _attend(query_QHD, key_SKD, value_SKD, positions_S[before:, None] >= positions_S, scale)
    # The fused causal kernel needs a square, and unlike a mask takes linear memory.
    return _attend(F.pad(query_QHD, (0, 0, 0, 0, before, 0)), key_SKD, value_SKD, None, scale)[before:]


def padded_heads(*tensors: Tensor) -> list[Tensor]:
    """With zeros, to one size that is a multiple of 8. Fused kernels take no other."""
    size = -(-max(tensor.shape[-1] for tensor in tensors) // 8) * 8
    return [x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in tensors]


def _attend(
    query_QHD: Tensor, key_SKD: Tensor, value_SKD: Tensor, mask_QS: Tensor | None, scale: float | None
) -> Tensor:
    """With no mask, it is causal."""
    if query_QHD.is_cuda:  # its kernel for masks and fp32 cannot share key heads
        repeats = query_QHD.shape[1] // key_SKD.shape[1]
        key_SKD, value_SKD = key_SKD.repeat_interleave(repeats, 1), value_SKD.repeat_interleave(repeats, 1)
    # Padded, or torch would fall back to a kernel that keeps every score.
    query, key, value = (x.transpose(0, 1)[None] for x in padded_heads(query_QHD, key_SKD, value_SKD))
    scale = scale or query_QHD.shape[2] ** -0.5
    output = F.scaled_dot_product_attention(
        query, key, value, mask_QS, is_causal=mask_QS is None, scale=scale, enable_gqa=True
    )
    output_QHD = output.squeeze(0).transpose(0, 1)
    return output_QHD if value.shape[3] == value_SKD.shape[2] else output_QHD[:, :, : value_SKD.shape[2]]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("this model's attention has its own mask")
    layout: AttentionLayout = options["areal_layout"]
    if not hasattr(module, "areal_window"):  # cached, or each layer index would be compiled separately
        module.areal_window = None if "sliding_window" in options else _configured_window(module)
    window = options.get("sliding_window", module.areal_window)
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    query_THD, key_TKD, value_TKD = (
        tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value)
    )
    soft_cap, sinks_H = options.get("softcap"), options.get("s_aux")
    extras = (soft_cap, sinks_H) if soft_cap or sinks_H is not None else ()
    return layout.attend(query_THD, key_TKD, value_TKD, options.get("scaling"), window, *extras)[None], None


def _configured_window(module: Any) -> int | None:
    """Some models apply their window through the mask alone."""
    config = getattr(module, "config", None)
    if layer_types := getattr(config, "layer_types", None):
        slides = layer_types[module.layer_idx] == "sliding_attention"
        return config.sliding_window if config and slides else None
    return getattr(config, "sliding_window", None)


AttentionInterface.register(IMPLEMENTATION, _attention)
