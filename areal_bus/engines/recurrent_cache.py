"""The torch engine's cache for a model with linear attention: each row also holds a recurrent state."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from areal_bus.engines.kv_cache import KvCache
from areal_bus.models.delta_rule import Convolution, DeltaInputs, Sequences
from areal_bus.models.recurrence import Kernels

_ID_BYTES = 8


class RecurrentCache(KvCache):
    """A row's state is that after its last token. Unlike its keys, it cannot be cut back to a prefix."""

    def __init__(self, usual_rows: int) -> None:
        super().__init__(usual_rows)
        self._states: list[Tensor] = []  # each layer's convolution tail and then its matrices, by row

    @property
    def bytes_per_token(self) -> int:
        """If all layers are linear, there are no keys, and a retained token costs only its id."""
        return super().bytes_per_token or _ID_BYTES

    @property
    def state_tokens(self) -> int:
        state_bytes = sum(stored.nbytes // len(stored) for stored in self._states)
        return -(-state_bytes // self.bytes_per_token)

    def reserve(
        self, rows: int, length: int, max_length: int, make_room: Callable[[int], object] = int
    ) -> None:
        super().reserve(rows, length, max_length, make_room)
        if self._states and len(self._states[0]) != self._rows:
            for index, old in enumerate(self._states):
                new = self._states[index] = old.new_zeros(self._rows, *old.shape[1:])
                new[: len(old)] = old[: self._rows]

    def move(self, source: int, target: int, length: int) -> None:
        """`length` must be all that the source has read."""
        super().move(source, target, length)
        for stored in self._states:
            stored[target] = stored[source]

    def read(self, row: int, start: int, end: int) -> Tensor:
        return super().read(row, start, end) if self._layers else torch.empty(end - start, 0)

    def restore(self, row: int, entries_TW: Tensor) -> None:
        if self._layers:
            super().restore(row, entries_TW)

    def read_state(self, row: int) -> list[Tensor]:
        return [stored[row].clone() for stored in self._states]

    def restore_state(self, row: int, state: list[Tensor] | None) -> None:
        """Put back what `read_state` gave, or with None, the state before any token."""
        for index, stored in enumerate(self._states):
            stored[row] = state[index] if state else 0

    def stored(self, index: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """That part of every row's state. It is allocated when it is first asked for."""
        if index == len(self._states):
            self._states.append(torch.zeros(self._rows, *shape, dtype=dtype, device=device))
        return self._states[index]


class _InRows:
    def __init__(self, cache: RecurrentCache) -> None:
        self._cache, self._layer = cache, 0

    def _tails(self, inputs_TC: Tensor, convolution: Convolution) -> Tensor:
        shape = convolution.tail, inputs_TC.shape[1]
        return self._cache.stored(2 * self._layer, shape, inputs_TC.dtype, inputs_TC.device)

    def _matrices(self, inputs: DeltaInputs) -> Tensor:
        self._layer += 1
        return self._cache.stored(
            2 * self._layer - 1, inputs.state_shape, torch.float32, inputs.beta_TH.device
        )


class DecodeRecurrence(_InRows):
    """A `Recurrence` in which token i is the next one of row i."""

    def convolve(self, inputs_TC: Tensor, convolution: Convolution, kernels: Kernels) -> Tensor:
        tails_TWC = self._tails(inputs_TC, convolution)[: len(inputs_TC)]
        windows_TWC = torch.cat([tails_TWC, inputs_TC[:, None]], 1)
        tails_TWC.copy_(windows_TWC[:, 1:])
        return kernels.convolve(windows_TWC, convolution).squeeze(1)

    def scan(self, inputs: DeltaInputs, kernels: Kernels) -> Tensor:
        return kernels.step(inputs, self._matrices(inputs)[: len(inputs.beta_TH)])


class PrefillRecurrence(_InRows):
    """A `Recurrence` in which each of these rows reads so many more tokens."""

    def __init__(
        self, cache: RecurrentCache, rows: list[int], lengths: list[int], device: torch.device
    ) -> None:
        super().__init__(cache)
        self._rows_B, self._sequences = torch.tensor(rows, device=device), Sequences(lengths, device)

    def convolve(self, inputs_TC: Tensor, convolution: Convolution, kernels: Kernels) -> Tensor:
        """Each row's tail is put before its tokens, so that one plain pass is right."""
        stored, tail, starts = self._tails(inputs_TC, convolution), convolution.tail, self._sequences.starts
        gaps_B = tail * torch.arange(len(self._rows_B), device=starts.device)
        places_T = torch.arange(len(inputs_TC), device=starts.device) + tail * self._owners_T
        tails_BW = gaps_B[:, None] + torch.arange(tail, device=starts.device)
        inputs_LC = inputs_TC.new_empty(len(inputs_TC) + tails_BW.numel(), inputs_TC.shape[1])
        inputs_LC[starts[:-1, None] + tails_BW] = stored[self._rows_B]
        inputs_LC[places_T + tail] = inputs_TC
        stored[self._rows_B] = inputs_LC[starts[1:, None] + tails_BW]
        return kernels.convolve(inputs_LC[None], convolution)[0, places_T]

    def scan(self, inputs: DeltaInputs, kernels: Kernels) -> Tensor:
        stored = self._matrices(inputs)
        outputs_THV, stored[self._rows_B] = kernels.scan(inputs, self._sequences, stored[self._rows_B])
        return outputs_THV

    @cached_property
    def _owners_T(self) -> Tensor:
        return torch.repeat_interleave(self._sequences.starts.diff())
