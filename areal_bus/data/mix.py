"""Several named data sets as one training set. schedule/mixed_order.py decides whose turn it is."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from areal_bus.data.dataset import TaskSource, fingerprint
from areal_bus.images import Image
from areal_bus.records import Task


class Mix:
    """A `TaskSource` with the first source's tasks, then the second's, and so on."""

    def __init__(self, sources: Mapping[str, TaskSource]) -> None:
        self.source, self.sources = "", sources
        self._sets = sets = list(sources.values())
        self._starts = list(accumulate(map(len, sets), initial=0))
        self.fingerprint = fingerprint([f"{name} {sources[name].fingerprint}\n" for name in sorted(sources)])
        self.has_code = any(tasks.has_code for tasks in sets)
        self.rows_with_images = sum(tasks.rows_with_images for tasks in sets)
        self.row_numbers: Sequence[int] = range(len(self))  # each source has numbers of its own
        self.left_out: list[int] = []
        self.repeats: dict[int, int] = {}
        self.task_count = len(self)
        self.is_plain = all(tasks.is_plain for tasks in sets)
        self.unread_columns = list(dict.fromkeys(name for tasks in sets for name in tasks.unread_columns))
        self.notes = [note for tasks in sets for note in tasks.notes]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Task:
        tasks, own_index = self._find(index)
        return tasks[own_index]

    def statement(self, index: int) -> Any:
        tasks, own_index = self._find(index)
        return tasks.statement(own_index)

    def image(self, digest: str) -> Image | None:
        return next(filter(None, (tasks.image(digest) for tasks in self._sets)), None)

    def _find(self, index: int) -> tuple[TaskSource, int]:
        number = bisect_right(self._starts, index) - 1
        return self._sets[number], index - self._starts[number]


def by_source(tasks: TaskSource) -> Mapping[str, TaskSource]:
    """A training set that is no mix has one source, with no name."""
    return tasks.sources if isinstance(tasks, Mix) else {"": tasks}
