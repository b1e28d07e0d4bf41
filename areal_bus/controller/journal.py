"""Writes to the disk off the event loop, and holds back whatever must not happen before them."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

from areal_bus.system.threads import SerialThread

Action = Callable[[], object]
T = TypeVar("T")


def one_by_one(changes: Iterable[Action]) -> None:
    for change in changes:
        change()


class Journal:
    """Changes commit in order, many to a transaction, and each one's `then` runs once it is on disk."""

    def __init__(self, transact: Callable[[Iterable[Action]], None], thread: SerialThread) -> None:
        self._transact, self._thread = transact, thread
        self._queued: list[tuple[tuple[Action, ...], Action | None]] = []
        self._has_work = asyncio.Event()
        self.is_idle = True

    def write(self, *changes: Action, then: Action | None = None) -> None:
        self._queued.append((changes, then))
        self._has_work.set()
        self.is_idle = False

    def call(self, change: Callable[[], T], then: Callable[[T], object]) -> None:
        """As `write`, but `then` gets what the change returned."""
        result: list[T] = []
        self.write(lambda: result.append(change()), then=lambda: then(result.pop()))

    async def flush(self) -> None:
        flushed = asyncio.Event()
        self.write(then=flushed.set)
        await flushed.wait()

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            await self._commit()
            self.is_idle = not self._queued

    async def _commit(self) -> None:
        entries, self._queued = self._queued, []
        if changes := [change for changes, _ in entries for change in changes]:
            await self._thread(self._transact, changes)
        for _, then in entries:
            if then:
                then()
