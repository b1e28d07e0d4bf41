"""Which task of which source stands at each position of a run that trains on a mix.

The source depends only on the position, the seed and the weights at that step. The task is the first in that
source's own order that has not been given out. So all that a resumed run needs is the ledger's list of tasks,
whatever has become of the weights.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, count
from typing import NamedTuple

import xxhash

from areal_bus.config.mix import shares_at
from areal_bus.config.schema import Config
from areal_bus.schedule.data_order import DataOrder, Pick
from areal_bus.store.data_record import TaskKey, source_and_row, task_key

_GOLDEN = (5**0.5 - 1) / 2  # its multiples, modulo 1, are spread as evenly as any sequence can be


class GivenTask(NamedTuple):
    """A position's latest attempt in the ledger."""

    position: int
    epoch: int | None
    key: TaskKey | None  # None if a repair found no record of it
    step: int | None  # that settled it
    is_lost: bool = False  # it has expired


class SourcePicker:
    """Systematic sampling: a batch's positions are equally spaced points on the line that the shares divide.

    So with shares of 0.7 and 0.3, a batch of 16 has 11 or 12 tasks of the first source. The points shift from
    batch to batch, which evens out the rounding and gives even a tiny share its turns.
    """

    def __init__(self, seed: int, batch_size: int) -> None:
        self._start = xxhash.xxh32_intdigest(f"{seed}/mix".encode()) / (1 << 32)
        self._points = [0] * batch_size  # not in rising order, so that the sources alternate within a batch
        for point, place in enumerate(sorted(range(batch_size), key=self._spread)):
            self._points[place] = point

    def source(self, position: int, shares: Mapping[str, float]) -> str:
        batch, place = divmod(position, len(self._points))
        point = (self._points[place] + self._spread(batch)) / len(self._points)
        names = sorted(name for name, share in shares.items() if share)
        return names[bisect_right(list(accumulate(shares[name] for name in names[:-1])), point)]

    def _spread(self, number: int) -> float:
        return (self._start + number * _GOLDEN) % 1


class SourceOrder(DataOrder):
    """One source's own epochs. Its tasks begin at `start` in the training set."""

    def __init__(self, config: Config, name: str, row_numbers: Sequence[int], start: int) -> None:
        seed = xxhash.xxh64_intdigest(f"{config.seed}/{name}".encode())
        super().__init__(len(row_numbers), seed, config.for_source(name).data.shuffle)
        self._name, self._row_numbers, self._start = name, row_numbers, start

    def pick(self, position: int, step: int) -> Pick:
        epoch, index = self.locate(position)
        return Pick(epoch, task_key(self._name, self._row_numbers[index]), self._start + index)

    def pick_of(self, epoch: int, key: TaskKey) -> Pick:
        return Pick(epoch, key, self._start + bisect_right(self._row_numbers, source_and_row(key)[1]) - 1)


def source_orders(config: Config, row_numbers: Mapping[str, Sequence[int]]) -> dict[str, SourceOrder]:
    """`row_numbers` are those of each source's tasks, in the order in which the training set joins them."""
    starts = accumulate(map(len, row_numbers.values()), initial=0)
    return {name: SourceOrder(config, name, rows, next(starts)) for name, rows in row_numbers.items()}


class MixedOrder:
    def __init__(
        self, config: Config, row_numbers: Mapping[str, Sequence[int]], given: Iterable[GivenTask] = ()
    ) -> None:
        self._schedules, orders = config.data.mix, source_orders(config, row_numbers)
        self._picker = SourcePicker(config.seed, config.train.batch_size)
        self._picks: dict[int, Pick] = {}
        taken: dict[str, set[tuple[int, int]]] = {name: set() for name in row_numbers}
        unrecorded = []
        for position, epoch, key, step, is_lost in given:
            if is_lost:
                continue
            if epoch is None or key is None:
                unrecorded.append((position, step or 0))
                continue
            name, _ = source_and_row(key)
            if name in taken:  # or it has left the mix, and a new attempt at this position gets another task
                pick = orders[name].pick_of(epoch, key)
                taken[name].add((epoch, pick.task))
                if step is None:
                    self._picks[position] = pick
        self._upcoming = {name: _untaken(order, taken[name]) for name, order in orders.items()}
        for position, step in unrecorded:
            self.pick(position, step)

    def pick(self, position: int, step: int) -> Pick:
        if position not in self._picks:
            name = self._picker.source(position, shares_at(self._schedules, step))
            self._picks[position] = next(self._upcoming[name])
        return self._picks[position]

    def forget(self, position: int) -> None:
        self._picks.pop(position, None)

    def take_metrics(self) -> dict[str, float | None]:
        return {}


def _untaken(order: SourceOrder, taken: set[tuple[int, int]]) -> Iterator[Pick]:
    for turn in count():
        pick = order.pick(turn, 0)
        if (pick.epoch, pick.task) in taken:
            taken.remove((pick.epoch, pick.task))
        else:
            yield pick
