"""Attention in tiles of scores, which the backward pass computes again, for what fused kernels cannot do.

Each query sees one range of keys. Tiles outside the ranges are skipped, so a window takes linear time too.
It is a pair of operators, so a compiled layer calls it without tracing its loops.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# The queries and the scores in a tile. A CPU's should stay in its cache, and a GPU's should keep it busy.
_CPU_TILE, _GPU_TILE = (128, 1 << 19), (1024, 1 << 25)
is_sound = True  # false once it has failed its self-check in this process


def attention(
    query_THD: Tensor,
    key_UKD: Tensor,
    value_UKD: Tensor,
    visible_S: Tensor | None,
    places_T3: Tensor,
    scale: float | None,
    window: int | None,
    soft_cap: float | None = None,
    sinks_H: Tensor | None = None,
    tile: int | None = None,
) -> Tensor:
    """`visible_S` finds each of the S keys among the U, so that no copy of a shared prefix is kept.

    `places_T3` comes from a `Visibility`.
    A sink is one more score in each of its head's softmaxes, with a value of zero.
    """
    inputs = query_THD, key_UKD, value_UKD, sinks_H, visible_S, places_T3
    output_THD: Tensor = (
        _forward(*inputs, scale, window, soft_cap, tile)[0]
        if is_sound
        else _plain_in_pieces(*inputs, scale, window, soft_cap)
    )
    return output_THD


def plain_attention(
    query_THD: Tensor,
    key_SKD: Tensor,
    value_SKD: Tensor,
    places_T3: Tensor,
    scale: float | None,
    window: int | None,
    soft_cap: float | None = None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """The definition, in fp32, with every score at once."""
    tokens, heads, size = query_THD.shape
    start_T1, own_T1, last_T1 = places_T3.to(query_THD.device).split(1, 1)
    keys_S = torch.arange(len(key_SKD), device=key_SKD.device)
    is_seen_TS = (keys_S >= start_T1) & (keys_S <= last_T1) & (own_T1 - keys_S < (window or len(keys_S)))
    key_SHD, value_SHD = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (key_SKD, value_SKD))
    with torch.autocast(query_THD.device.type, enabled=False):
        scores_HTS = torch.einsum("thd,shd->hts", query_THD.float(), key_SHD) * (scale or size**-0.5)
        if soft_cap:
            scores_HTS = torch.tanh(scores_HTS / soft_cap) * soft_cap
        scores_HTS = scores_HTS.masked_fill(~is_seen_TS, -torch.inf)
        if sinks_H is not None:
            scores_HTS = torch.cat([scores_HTS, sinks_H.float()[:, None, None].expand(-1, tokens, 1)], 2)
        weights_HTS = scores_HTS.softmax(2)[:, :, : len(keys_S)]
        return torch.einsum("hts,shd->thd", weights_HTS, value_SHD).to(query_THD.dtype)


def _plain_in_pieces(
    query_THD: Tensor,
    key_UKD: Tensor,
    value_UKD: Tensor,
    sinks_H: Tensor | None,
    visible_S: Tensor | None,
    places_T3: Tensor,
    scale: float | None,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    """The way out if the operators are wrong here. It is slower, but its memory is linear too."""

    def piece(query_QHD: Tensor, places_Q3: Tensor) -> Tensor:
        start, end = int(places_Q3[:, 0].min()), int(places_Q3[:, 2].max()) + 1
        keys = slice(start, end) if visible_S is None else visible_S[start:end]
        options = scale, window, soft_cap, sinks_H
        return plain_attention(query_QHD, key_UKD[keys], value_UKD[keys], places_Q3 - start, *options)

    pieces = zip(query_THD.split(_CPU_TILE[0]), places_T3.split(_CPU_TILE[0]), strict=True)
    return torch.cat([checkpoint(piece, *inputs, use_reentrant=False) for inputs in pieces])


class _Tiles:
    """The G query heads that share a key head count as more queries, so N is T times G."""

    def __init__(
        self, query_THD: Tensor, key_UKD: Tensor, places_T3: Tensor, window: int | None, tile: int | None
    ) -> None:
        _, heads, _ = query_THD.shape
        self.key_heads, self._group = key_UKD.shape[1], heads // key_UKD.shape[1]
        self.dtype = torch.float32 if query_THD.is_cpu else query_THD.dtype
        self._starts_T, own_T, self._last_T = places_T3.numpy().T
        self._first_T = np.maximum(self._starts_T, own_T - window + 1) if window else self._starts_T
        ranges_2N = np.stack([self._first_T, self._last_T]).repeat(self._group, 1)
        on_device_2N = torch.from_numpy(ranges_2N).to(query_THD.device, non_blocking=True)  # with no wait
        self._first_N1, self._last_N1 = on_device_2N[:, :, None]
        queries, scores = _CPU_TILE if query_THD.is_cpu else _GPU_TILE
        self._queries, self._keys = (
            (tile, tile) if tile else (queries, max(scores // heads // queries, queries))
        )
        # A GPU pays for launching a tile, however small it is. A CPU pays for each score.
        self._joins_segments = bool(tile) or not query_THD.is_cpu

    def grouped(self, tensor_THD: Tensor) -> Tensor:
        by_head_KTGD: Tensor = tensor_THD.unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        return by_head_KTGD.flatten(1, 2).to(self.dtype).contiguous()

    def ungrouped(self, tensor_KND: Tensor, dtype: torch.dtype) -> Tensor:
        by_token_TKGD: Tensor = tensor_KND.unflatten(1, (-1, self._group)).transpose(0, 1)
        return by_token_TKGD.flatten(1, 2).to(dtype).contiguous()

    def sinks(self, sinks_H: Tensor) -> Tensor:
        """KN1."""
        return sinks_H.float().view(self.key_heads, -1).repeat(1, len(self._last_T))[:, :, None]

    def spans(self) -> Iterator[tuple[slice, slice]]:
        """The queries in T, and the keys in S that they see, of a segment or of several that fit one tile."""
        ends = [*(np.flatnonzero(np.diff(self._starts_T)) + 1).tolist(), len(self._starts_T)]
        start = 0
        for end, next_end in zip_longest(ends, ends[1:]):
            if not (self._joins_segments and next_end and self._fit_one_tile(start, next_end)):
                yield slice(start, end), slice(int(self._first_T[start]), int(self._last_T[end - 1]) + 1)
                start = end

    def _fit_one_tile(self, start: int, end: int) -> bool:
        return end - start <= self._queries and self._last_T[end - 1] - self._first_T[start] < self._keys

    def of(self, queries: slice, keys: slice) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """A span's tiles: the rows in N, the columns among its keys, and which scores are hidden."""
        for start in range(queries.start, queries.stop, self._queries):
            end = min(start + self._queries, queries.stop)
            rows = slice(start * self._group, end * self._group)
            # Neither end of the ranges ever goes back, so the first and last queries bound the others'.
            (first, latest_first), (earliest_last, last) = (
                bound_T[[start, end - 1]].tolist() for bound_T in (self._first_T, self._last_T)
            )
            for left in range(first, last + 1, self._keys):
                right, is_hidden_RC = min(left + self._keys, last + 1), None
                if left < latest_first or right - 1 > earliest_last:
                    keys_C = torch.arange(left, right, device=self._first_N1.device)
                    is_hidden_RC = (keys_C < self._first_N1[rows]) | (keys_C > self._last_N1[rows])
                yield rows, slice(left - keys.start, right - keys.start), is_hidden_RC


def product(left_BMI: Tensor, right_BIO: Tensor) -> Tensor:
    """In the right one's precision, with a result in fp32. That precision is fp32 on a CPU."""
    if right_BIO.dtype == torch.float32:
        return torch.bmm(left_BMI, right_BIO)
    return torch.bmm(left_BMI.to(right_BIO.dtype), right_BIO, out_dtype=torch.float32)


@torch.library.custom_op("areal_bus::blockwise_attention", mutates_args=())
def _forward(
    query_THD: Tensor,
    key_UKD: Tensor,
    value_UKD: Tensor,
    sinks_H: Tensor | None,
    visible_S: Tensor | None,
    places_T3: Tensor,
    scale: float | None,
    window: int | None,
    soft_cap: float | None,
    tile: int | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator."""
    tiles, scale = _Tiles(query_THD, key_UKD, places_T3, window, tile), scale or query_THD.shape[2] ** -0.5
    query_KND = tiles.grouped(query_THD)
    # Each softmax is summed tile by tile, relative to the highest score that it has met so far.
    output_KND = query_KND.new_zeros(*query_KND.shape[:2], value_UKD.shape[2], dtype=torch.float32)
    sum_KN1 = torch.full_like(output_KND[:, :, :1], sinks_H is not None)
    highest_KN1 = torch.full_like(sum_KN1, -1e30) if sinks_H is None else tiles.sinks(sinks_H)
    with torch.autocast(query_THD.device.type, enabled=False):
        for queries, keys in tiles.spans():
            among_U = keys if visible_S is None else visible_S[keys]
            key_KLD, value_KLD = tiles.grouped(key_UKD[among_U]), tiles.grouped(value_UKD[among_U])
            for rows, columns, is_hidden_RC in tiles.of(queries, keys):
                scores_KRC = product(query_KND[:, rows], key_KLD[:, columns].mT).mul_(scale / (soft_cap or 1))
                if soft_cap:
                    scores_KRC.tanh_().mul_(soft_cap)
                if is_hidden_RC is not None:
                    scores_KRC.masked_fill_(is_hidden_RC, -torch.inf)
                highest_KR1 = torch.maximum(highest_KN1[:, rows], scores_KRC.amax(2, keepdim=True))
                weights_KRC = scores_KRC.sub_(highest_KR1).exp_()
                decay_KR1 = (highest_KN1[:, rows] - highest_KR1).exp_()
                highest_KN1[:, rows] = highest_KR1
                sum_KN1[:, rows].mul_(decay_KR1).add_(weights_KRC.sum(2, keepdim=True))
                output_KND[:, rows].mul_(decay_KR1).add_(product(weights_KRC, value_KLD[:, columns]))
    return tiles.ungrouped(output_KND.div_(sum_KN1), query_THD.dtype), highest_KN1 + sum_KN1.log()


@torch.library.custom_op("areal_bus::blockwise_attention_backward", mutates_args=())
def _backward(
    gradient_THD: Tensor,
    output_THD: Tensor,
    log_sum_KN1: Tensor,
    query_THD: Tensor,
    key_UKD: Tensor,
    value_UKD: Tensor,
    sinks_H: Tensor | None,
    visible_S: Tensor | None,
    places_T3: Tensor,
    scale: float | None,
    window: int | None,
    soft_cap: float | None,
    tile: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the queries, keys, values and sinks."""
    tiles, scale = _Tiles(query_THD, key_UKD, places_T3, window, tile), scale or query_THD.shape[2] ** -0.5
    query_KND, gradient_KND = tiles.grouped(query_THD), tiles.grouped(gradient_THD)
    mean_KN1 = (gradient_KND.float() * tiles.grouped(output_THD)).sum(2, keepdim=True)
    to_query_KND, to_key_UKD, to_value_UKD = map(_zeros_in_fp32, (query_KND, key_UKD, value_UKD))
    with torch.autocast(query_THD.device.type, enabled=False):
        for queries, keys in tiles.spans():
            among_U = keys if visible_S is None else visible_S[keys]
            key_KLD, value_KLD = tiles.grouped(key_UKD[among_U]), tiles.grouped(value_UKD[among_U])
            to_key_KLD, to_value_KLD = _zeros_in_fp32(key_KLD), _zeros_in_fp32(value_KLD)
            for rows, columns, is_hidden_RC in tiles.of(queries, keys):
                scores_KRC = product(query_KND[:, rows], key_KLD[:, columns].mT).mul_(scale / (soft_cap or 1))
                weights_KRC = scores_KRC.tanh_() * soft_cap if soft_cap else scores_KRC
                if is_hidden_RC is not None:
                    weights_KRC.masked_fill_(is_hidden_RC, -torch.inf)
                weights_KRC.sub_(log_sum_KN1[:, rows]).exp_()
                to_value_KLD[:, columns].add_(product(weights_KRC.mT, gradient_KND[:, rows]))
                to_scores_KRC = product(gradient_KND[:, rows], value_KLD[:, columns].mT)
                to_scores_KRC.sub_(mean_KN1[:, rows]).mul_(weights_KRC)
                if soft_cap:
                    to_scores_KRC = torch.ops.aten.tanh_backward(to_scores_KRC, scores_KRC)
                to_scores_KRC = to_scores_KRC.to(tiles.dtype)
                to_query_KND[:, rows].add_(product(to_scores_KRC, key_KLD[:, columns]))
                to_key_KLD[:, columns].add_(product(to_scores_KRC.mT, query_KND[:, rows]))
            for total_UKD, part_KLD in ((to_key_UKD, to_key_KLD), (to_value_UKD, to_value_KLD)):
                if isinstance(among_U, slice):
                    total_UKD[among_U].add_(part_KLD.transpose(0, 1))
                else:  # a key that several segments share is there several times
                    total_UKD.index_add_(0, among_U, part_KLD.transpose(0, 1))
    to_sinks_H = to_query_KND.new_zeros(query_THD.shape[1])
    if sinks_H is not None:
        to_sinks_KN1 = -(tiles.sinks(sinks_H) - log_sum_KN1).exp() * mean_KN1
        to_sinks_H = tiles.ungrouped(to_sinks_KN1, torch.float32).sum((0, 2))
    to_query_THD = tiles.ungrouped(to_query_KND.mul_(scale), query_THD.dtype)
    return (
        to_query_THD,
        to_key_UKD.mul_(scale).to(key_UKD.dtype),
        to_value_UKD.to(value_UKD.dtype),
        to_sinks_H,
    )


def _zeros_in_fp32(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


@_forward.register_fake
def _forward_shapes(query_THD: Tensor, key_UKD: Tensor, value_UKD: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    (tokens, heads, _size), key_heads = query_THD.shape, key_UKD.shape[1]
    log_sum_KN1 = query_THD.new_empty(key_heads, tokens * (heads // key_heads), 1, dtype=torch.float32)
    return query_THD.new_empty(tokens, heads, value_UKD.shape[2]), log_sum_KN1


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    query_THD, _, _ = inputs = arguments[3:6]
    to_sinks_H = query_THD.new_empty(query_THD.shape[1], dtype=torch.float32)
    return *(tensor.new_empty(tensor.shape) for tensor in inputs), to_sinks_H


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options, ctx.has_sinks = inputs[6:], inputs[3] is not None


def _gradients(ctx: Any, gradient_THD: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *to_inputs, to_sinks_H = _backward(gradient_THD, *ctx.saved_tensors, *ctx.options)
    return *to_inputs, to_sinks_H if ctx.has_sinks else None, *[None] * 6


_forward.register_autograd(_gradients, setup_context=_save)
OPERATOR = torch.ops.areal_bus.blockwise_attention.default
