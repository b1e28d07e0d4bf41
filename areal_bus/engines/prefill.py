"""Filling rows of the KV cache, with only the tokens that no row and no finished turn has computed."""

from bisect import bisect, insort
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from areal_bus.engines.kv_cache import KvCache
from areal_bus.engines.prefix_cache import PrefixCache, shared_length
from areal_bus.models import blockwise, flash
from areal_bus.models.attention import causal_attention
from areal_bus.models.recurrence import Recurrence
from areal_bus.models.visibility import Visibility

MOST_KEYS = 1 << 18  # in one pass, because the flash kernel needs a copy of them


class Row(NamedTuple):
    ids: list[int]
    number: int


class Part(NamedTuple):
    """A row's tokens from `start` on are computed. Those before are in place, or in the row `source`."""

    row: Row
    start: int
    source: int | None


def plan_passes(
    cache: KvCache, prefixes: PrefixCache, is_long: bool, filled: list[Row], empty: list[Row], limit: int
) -> Iterator[list[Part]]:
    """Copies what is known into the empty rows, and yields the rest in passes of about `limit` tokens.

    Each pass must be run before the next is asked for.
    """
    sources = sorted(filled)
    parts: dict[int, Part] = {}
    tokens = keys = 0
    for row in empty:
        place = bisect(sources, row)  # in sorted order, a neighbour shares the longest prefix
        neighbours = sources[max(place - 1, 0) : place + 1]
        start, source = max(
            ((shared_length(row.ids, other.ids), other.number) for other in neighbours), default=(0, 0)
        )
        insort(sources, row)
        pieces = prefixes.find(row.ids, is_long)
        if (retained := sum(map(len, pieces))) > start:
            cache.restore(row.number, torch.cat(pieces))
            part = Part(row, retained, None)
        elif start and source not in parts:
            cache.move(source, row.number, start)
            part = Part(row, start, None)
        else:
            part = Part(row, start, source if start else None)
        if part.start < len(row.ids) or part.source is not None:
            parts[row.number] = part
            tokens, keys = tokens + len(row.ids) - part.start, keys + len(row.ids)
        if tokens >= limit or keys >= MOST_KEYS:
            yield list(parts.values())
            parts, tokens, keys = {}, 0, 0
    if parts:
        yield list(parts.values())


class Prefill:
    """An `AttentionLayout` whose tokens leave their keys and values in their rows, and attend to those."""

    recurrence: Recurrence | None = None

    def __init__(self, cache: KvCache, parts: list[Part], device: torch.device, has_flash: bool) -> None:
        self._cache, self._layer = cache, 0
        self._copies = [part for part in parts if part.source is not None]
        parts = [part for part in parts if part.start < len(part.row.ids)]
        self._rows = [part.row for part in parts]
        self._query_lengths = [len(row.ids) - start for row, start, _ in parts]
        self.ids_T, self.positions_T, self._rows_T = (
            torch.from_numpy(indices).to(device)
            for indices in (
                np.concatenate([row.ids[start:] for row, start, _ in parts]),
                np.concatenate([np.arange(start, len(row.ids)) for row, start, _ in parts]),
                np.repeat([row.number for row in self._rows], self._query_lengths),
            )
        )
        key_lengths = [len(row.ids) for row in self._rows]
        self.visibility = Visibility(self._query_lengths, key_lengths)
        self._flash = None
        if has_flash:
            self._flash = flash.Segments(self._query_lengths, key_lengths, device, self.visibility)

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
        layer = self._cache.write(self._layer, self._rows_T, self.positions_T, key_TKD, value_TKD)
        self._layer += 1
        for stored in layer:
            for row, start, source in self._copies:  # in order, because a source may itself be a copy
                stored[row.number, :, :start] = stored[source, :, :start]
        keys, values = (
            [stored[number, :, : len(ids)].transpose(0, 1) for ids, number in self._rows] for stored in layer
        )
        if self._flash or soft_cap or sinks_H is not None or not self.visibility.is_causal(window):
            key_SKD, value_SKD = torch.cat(keys), torch.cat(values)
            options = scale, window, soft_cap, sinks_H
            if self._flash:
                return self._flash.attend(query_THD, key_SKD, value_SKD, *options)
            places_T3 = self.visibility.places(window)
            return blockwise.attention(query_THD, key_SKD, value_SKD, None, places_T3, *options)
        dtype = torch.float32 if value_TKD.is_cpu else value_TKD.dtype  # as in the trainer
        outputs = [
            causal_attention(query.to(dtype), key.to(dtype), value.to(dtype), scale, window)
            for query, key, value in zip(query_THD.split(self._query_lengths), keys, values, strict=True)
        ]
        return torch.cat(outputs).to(value_TKD.dtype)
