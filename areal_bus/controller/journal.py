"""Writes to the ledger off the event loop, and holds back whatever must not happen before them."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from areal_bus.controller.ledger import Ledger
from areal_bus.system.threads import SerialThread

Action = Callable[[], object]


class Journal:
    """Changes commit in order, many to a transaction, and each one's `then` runs once it is on disk."""

    def __init__(self, ledger: Ledger, thread: SerialThread) -> None:
        self.ledger = ledger
        self._thread = thread
        self._queued: list[tuple[tuple[Action, ...], Action | None]] = []
        self._has_work = asyncio.Event()

    def write(self, *changes: Action, then: Action | None = None) -> None:
        self._queued.append((changes, then))
        self._has_work.set()

    async def flush(self) -> None:
        flushed = asyncio.Event()
        self.write(then=flushed.set)
        await flushed.wait()

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            entries, self._queued = self._queued, []
            await self._thread(self.ledger.transact, [change for changes, _ in entries for change in changes])
            for _, then in entries:
                if then:
                    then()
