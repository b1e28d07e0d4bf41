"""Which keys each query sees: its own sequence up to itself, and in some models the rest of its image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Visibility:
    """Which keys each query sees, in a row of segments. A segment's queries are the last of its keys.

    T counts the queries and S the keys, one segment after another.
    """

    def __init__(self, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> None:
        key_ends, query_ends = np.cumsum(key_lengths), np.cumsum(query_lengths)
        starts_T = np.repeat(key_ends - key_lengths, query_lengths)
        own_T = np.arange(len(starts_T)) + np.repeat(key_ends - query_ends, query_lengths)
        self._places_T3 = np.stack([starts_T, own_T, own_T], 1).astype(np.int64)
        self.causal_T3 = torch.from_numpy(self._places_T3)
        """On the CPU: where each query's segment starts in S, its own place, and the last that it sees."""
        self._opened_T3, self._blocks_in_full_layers = self.causal_T3, False
        self._block_rows_B: Tensor | None = None
        self._opened_B3, self._most_keys = self.causal_T3, max(key_lengths)

    def open_blocks(self, blocks: Sequence[tuple[int, int]], in_full_layers: bool) -> None:
        """Let the tokens from each start to its end see each other both ways, as an image's do in Gemma.

        Layers with a window always do so, and still see no further back than the window.
        """
        places_T3 = self._places_T3.copy()
        for start, end in blocks:
            if not 0 <= start < end <= len(places_T3) or places_T3[start, 0] != places_T3[end - 1, 0]:
                raise ValueError(f"tokens {start} to {end} see each other, so they must be in one segment")
            places_T3[start:end, 2] = places_T3[end - 1, 1]
        rows_B = np.flatnonzero(places_T3[:, 2] > places_T3[:, 1])
        self._opened_T3, self._opened_B3 = torch.from_numpy(places_T3), torch.from_numpy(places_T3[rows_B])
        self._block_rows_B = torch.from_numpy(rows_B) if len(rows_B) else None
        self._blocks_in_full_layers = in_full_layers

    def looking_ahead(self, window: int | None) -> tuple[Tensor, Tensor] | None:
        """The queries that see later tokens in such a layer, and their places, if there are any."""
        if self._block_rows_B is None or not (window or self._blocks_in_full_layers):
            return None
        return self._block_rows_B, self._opened_B3

    def is_causal(self, window: int | None) -> bool:
        """Whether each query in such a layer sees all of its segment up to itself, and no more."""
        return not (window and window < self._most_keys) and not self.looking_ahead(window)

    def places(self, window: int | None) -> Tensor:
        """As `causal_T3`, with the blocks that are open in such a layer."""
        return self._opened_T3 if self.looking_ahead(window) else self.causal_T3
