"""Where a worker's time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from areal_bus.records import Activity

_BY_PRECEDENCE: tuple[Activity, ...] = get_args(Activity)
# These are decoded in one batch, so its time is split by their numbers of answers.
_ONE_BATCH: tuple[Activity, ...] = ("evaluating", "generating")


class Meter:
    """Splits elapsed time among activities. At a `concurrency` of 4, one job counts for a quarter of it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.concurrency = 1
        self._clock, self._updated_at = clock, clock()
        self._running: Counter[Activity] = Counter()
        self._seconds: defaultdict[Activity, float] = defaultdict(float)

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        self._update()
        self._running[activity] += 1
        try:
            yield
        finally:
            self._update()
            self._running[activity] -= 1

    def read(self) -> dict[Activity, float]:
        self._update()
        return dict(self._seconds)

    def _update(self) -> None:
        now, free = self._clock(), self.concurrency
        for activity in _BY_PRECEDENCE:
            if taken := free if activity == "idle" else min(self._running[activity], free):
                self._add(activity, (now - self._updated_at) * taken / self.concurrency)
                free -= taken
        self._updated_at = now

    def _add(self, activity: Activity, seconds: float) -> None:
        if activity not in _ONE_BATCH:
            self._seconds[activity] += seconds
            return
        answers = sum(self._running[kind] for kind in _ONE_BATCH)
        for kind in _ONE_BATCH:
            if count := self._running[kind]:
                self._seconds[kind] += seconds * count / answers
