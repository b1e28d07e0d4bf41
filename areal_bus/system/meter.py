"""Where a worker's time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from areal_bus.records import Activity

_BY_PRECEDENCE: tuple[Activity, ...] = get_args(Activity)
_ONE_BATCH: tuple[Activity, ...] = ("evaluating", "generating")  # which share its time by their answers


class Meter:
    """Its seconds add up to its age. With four `hands`, one piece of work takes a quarter of each second."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.concurrency = 1
        self._clock, self._settled_at = clock, clock()
        self._under_way: Counter[Activity] = Counter()
        self._seconds: defaultdict[Activity, float] = defaultdict(float)

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        self._settle()
        self._under_way[activity] += 1
        try:
            yield
        finally:
            self._settle()
            self._under_way[activity] -= 1

    def read(self) -> dict[Activity, float]:
        self._settle()
        return dict(self._seconds)

    def _settle(self) -> None:
        now, free = self._clock(), self.concurrency
        for activity in _BY_PRECEDENCE:
            if taken := free if activity == "idle" else min(self._under_way[activity], free):
                self._credit(activity, (now - self._settled_at) * taken / self.concurrency)
                free -= taken
        self._settled_at = now

    def _credit(self, activity: Activity, seconds: float) -> None:
        if activity not in _ONE_BATCH:
            self._seconds[activity] += seconds
            return
        answers = sum(self._under_way[each] for each in _ONE_BATCH)
        for each in _ONE_BATCH:
            if count := self._under_way[each]:
                self._seconds[each] += seconds * count / answers
