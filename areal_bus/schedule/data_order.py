"""Which task stands at each position of a run."""

from typing import NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from areal_bus.store.data_record import TaskKey


class Pick(NamedTuple):
    epoch: int
    key: TaskKey  # in the ledger
    task: int  # its index in today's training set


class Order(Protocol):
    def pick(self, position: int, step: int) -> Pick:
        """The task for a group that is expected to train in `step`. A position always gets the same one."""

    def forget(self, position: int) -> None:
        """That position will not be tried again."""

    def take_metrics(self) -> dict[str, float | None]:
        """Of the picks since the last call."""


class DataOrder:
    """A function of the seed alone, so a resumed run needs only its position."""

    def __init__(self, rows: int, seed: int, shuffle: bool) -> None:
        self._rows = rows
        self._seed = seed
        self._shuffle = shuffle
        self._orders: dict[int, NDArray[np.int64]] = {}

    def pick(self, position: int, step: int) -> Pick:
        epoch, row = self.locate(position)
        return Pick(epoch, row, self.task_index(row))

    def pick_of(self, epoch: int, key: TaskKey) -> Pick:
        """For a group that the ledger has."""
        return Pick(epoch, key, self.task_index(int(key)))

    def forget(self, position: int) -> None:
        """Nothing is kept for a position."""

    def take_metrics(self) -> dict[str, float | None]:
        return {}

    def start_of(self, epoch: int) -> int:
        """The first position, of those that this order decides, in that epoch or a later one."""
        return epoch * self._rows

    def locate(self, position: int) -> tuple[int, int]:
        """The epoch and the row."""
        epoch, index = divmod(position, self._rows)
        if not self._shuffle:
            return epoch, index
        if epoch not in self._orders:
            # RandomState, because numpy promises that its stream will never change.
            shuffler = np.random.RandomState(xxhash.xxh32_intdigest(f"{self._seed}/{epoch}".encode()))
            self._orders = {near: order for near, order in self._orders.items() if abs(near - epoch) == 1}
            self._orders[epoch] = shuffler.permutation(self._rows)
        return epoch, int(self._orders[epoch][index])

    def task_index(self, row: int) -> int:
        """Where the task with this row number is in today's data set."""
        return row
