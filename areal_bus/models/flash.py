"""A whole pack's attention in one call of the variable-length flash kernel, on CUDA."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


class Segments(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> Self:
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (query_lengths, key_lengths)
        )
        return cls(query_starts, key_starts, max(query_lengths), max(key_lengths))


def fits_flash_attention(query_THD: Tensor, value_TKD: Tensor) -> bool:
    size = query_THD.shape[-1]
    return (
        query_THD.is_cuda
        and query_THD.dtype == torch.bfloat16
        and size == value_TKD.shape[-1]
        and size % 8 == 0
        and size <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query_THD.device) >= (8, 0)
    )


def flash_attention(
    query_THD: Tensor,
    key_SKD: Tensor,
    value_SKD: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """The kernel aligns each segment's last query with its last key, so a branch sees its whole trunk."""
    repeats = query_THD.shape[1] // key_SKD.shape[1]  # older releases of torch cannot share key heads here
    output_THD = varlen_attn(
        query_THD.contiguous(),
        key_SKD.repeat_interleave(repeats, 1),
        value_SKD.repeat_interleave(repeats, 1),
        *segments,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
    )
    assert isinstance(output_THD, Tensor)
    return output_THD
