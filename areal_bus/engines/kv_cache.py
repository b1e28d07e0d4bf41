"""The torch engine's KV cache: one row per running answer, written in place."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_bus.models import blockwise
from areal_bus.models.recurrence import Recurrence

_WINDOWS_WORTH_COPYING = 3  # in longer rows, copying a window costs less than masking the rest


class KvCache:
    """Rows stay packed at the front, so a decoding step reads a view and copies nothing."""

    def __init__(self, usual_rows: int) -> None:
        self._usual_rows = usual_rows  # no spare rows are allocated beyond this many
        self.max_tokens = 1 << 62  # the limit that memory puts on rows times length
        self._rows = 0
        self._length = 0
        self._layers: list[list[Tensor]] = []  # keys and values, each rows x heads x length x dim

    @property
    def bytes_per_token(self) -> int:
        return sum(width * stored.itemsize for stored, width in self._widths())

    @property
    def state_tokens(self) -> int:
        """What a row holds whatever its length, as the number of tokens that take as much memory."""
        return 0

    @property
    def spare_tokens(self) -> int:
        """What the rows leave of `max_tokens`, less one row for a sequence that is being copied."""
        return max(self.max_tokens - (self._rows + 1) * (self._length + self.state_tokens), 0)

    def reserve(
        self, rows: int, length: int, max_length: int, make_room: Callable[[int], object] = int
    ) -> None:
        """Grows with room to spare, so that copying is rare. rows x length must be within `max_tokens`.

        Before it takes more memory, it calls `make_room` with the new `spare_tokens`.
        """
        if rows <= self._rows and length <= self._length:
            return
        state = self.state_tokens
        self._length = min(max(length * 3 // 2, 64), max_length, self.max_tokens // rows - state)
        self._rows = min(
            rows * 3 // 2, max(rows, self._usual_rows), self.max_tokens // (self._length + state)
        )
        make_room(self.spare_tokens)
        for layer in self._layers:
            for index, old in enumerate(layer):
                new = layer[index] = self._allocate(old[0, :, 0])
                kept = old[: self._rows, :, : self._length]
                new[: kept.shape[0], :, : kept.shape[2]] = kept

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self._layers:
            for stored in layer:
                stored[target, :, :length] = stored[source, :, :length]

    def read(self, row: int, start: int, end: int) -> Tensor:
        """A copy of those positions, with all layers' keys and values side by side."""
        entries_TW = self._layers[0][0].new_empty(end - start, sum(width for _, width in self._widths()))
        for stored, entries_KTD in self._by_layer(entries_TW):
            entries_KTD.copy_(stored[row, :, start:end])
        return entries_TW

    def restore(self, row: int, entries_TW: Tensor) -> None:
        """Put what `read` gave at the start of a row."""
        for stored, entries_KTD in self._by_layer(entries_TW):
            stored[row, :, : len(entries_TW)] = entries_KTD

    def write(self, layer: int, rows_N: Tensor, positions_N: Tensor, *entries_NKD: Tensor) -> list[Tensor]:
        if layer == len(self._layers):
            self._layers.append([self._allocate(entry[0]) for entry in entries_NKD])
        for stored, entry in zip(self._layers[layer], entries_NKD, strict=True):
            stored[rows_N, :, positions_N] = entry
        return self._layers[layer]

    def _widths(self) -> list[tuple[Tensor, int]]:
        return [(stored, stored.shape[1] * stored.shape[3]) for layer in self._layers for stored in layer]

    def _by_layer(self, entries_TW: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        tensors, widths = zip(*self._widths(), strict=True)
        for stored, part_TW in zip(tensors, entries_TW.split(widths, 1), strict=True):
            yield stored, part_TW.unflatten(1, (stored.shape[1], -1)).transpose(0, 1)

    def _allocate(self, entry_KD: Tensor) -> Tensor:
        # Zeros, because a masked NaN would still spoil the weighted sum.
        return entry_KD.new_zeros(self._rows, entry_KD.shape[0], self._length, entry_KD.shape[1])


class Decode:
    """An `AttentionLayout` in which token i is the next one of row i."""

    recurrence: Recurrence | None = None

    def __init__(self, cache: KvCache, positions_B: Tensor, length: int) -> None:
        self._cache, self._positions_B, self._length, self._layer = cache, positions_B, length, 0
        self._rows_B = torch.arange(len(positions_B), device=positions_B.device)
        self._masks: dict[int | None, Tensor] = {}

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
        rows, heads, size = query_THD.shape
        stored = self._cache.write(self._layer, self._rows_B, self._positions_B, key_TKD, value_TKD)
        self._layer += 1
        # With so few queries, two plain products are twice as fast as a CPU's attention kernel in bf16.
        # They read whole rows of the cache, because a slice of a row would be copied first.
        capacity = stored[0].shape[2]
        by_products = key_TKD.is_cpu and key_TKD.dtype == torch.bfloat16 and capacity <= 2 * self._length
        length = capacity if by_products else self._length
        if window and self._length > _WINDOWS_WORTH_COPYING * window:
            starts_B1 = (self._positions_B[:, None] - window + 1).clamp(min=0)
            seen_BL = starts_B1 + torch.arange(window, device=starts_B1.device)
            keys_BKLD, values_BKLD = (x[self._rows_B[:, None], :, seen_BL].transpose(1, 2) for x in stored)
        else:
            seen_BL = None
            keys_BKLD, values_BKLD = (entries[:rows, :, :length] for entries in stored)
        if window not in self._masks:
            self._masks[window] = self._mask(seen_BL, length, window, key_TKD.dtype)
        # The query heads that share a key head are treated as positions, so keys are never repeated.
        query_BKGD, mask_B11L = query_THD.unflatten(1, (key_TKD.shape[1], -1)), self._masks[window]
        if not (by_products or soft_cap or sinks_H is not None):
            output = F.scaled_dot_product_attention(
                query_BKGD, keys_BKLD, values_BKLD, mask_B11L, scale=scale
            )
            return output.reshape(rows, heads, -1)
        scores_BKGL = _scores(query_BKGD, keys_BKLD).mul_(scale or size**-0.5)
        if soft_cap:
            scores_BKGL.div_(soft_cap).tanh_().mul_(soft_cap)
        weights_BKGL = scores_BKGL.add_(mask_B11L).softmax(-1)
        if sinks_H is not None:  # the share of the weight that a sink leaves to the keys
            sinks_KG1 = sinks_H.view(*query_BKGD.shape[1:3], 1)
            weights_BKGL *= torch.sigmoid(scores_BKGL.logsumexp(-1, keepdim=True) - sinks_KG1)
        return (weights_BKGL.to(values_BKLD.dtype) @ values_BKLD).reshape(rows, heads, -1)

    def _mask(self, seen_BL: Tensor | None, length: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """To add to the scores of these positions, or of all: 0 for a visible one, or minus infinity."""
        if seen_BL is None:
            seen_BL = torch.arange(length, device=self._positions_B.device)[None]
        distance_B11L = (self._positions_B[:, None] - seen_BL)[:, None, None]
        is_hidden_B11L = (distance_B11L < 0) | (distance_B11L >= (window or length))
        return torch.zeros_like(distance_B11L, dtype=dtype).masked_fill_(is_hidden_B11L, -torch.inf)


def _scores(query_BKGD: Tensor, keys_BKLD: Tensor) -> Tensor:
    """In fp32. Only a GPU can multiply in bf16 without rounding the result to bf16."""
    if keys_BKLD.is_cpu:
        return (query_BKGD @ keys_BKLD.mT).float()
    scores = blockwise.product(query_BKGD.flatten(0, 1), keys_BKLD.flatten(0, 1).mT)
    return scores.view(*query_BKGD.shape[:3], -1)
