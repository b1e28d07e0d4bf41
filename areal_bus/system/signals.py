"""Signals to stop. The first requests an orderly stop, and a Ctrl-C after it forces an immediate one."""

import asyncio
import queue
import signal
from functools import partial
from typing import Any


class StopSignals:
    """A repeated SIGTERM changes nothing: schedulers signal every process, and supervisors pass it on too."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.requested = asyncio.Event()
        self._forced = asyncio.Event()
        self._arrivals: queue.SimpleQueue[int] = queue.SimpleQueue()  # the one kind that a handler may use
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # honour nohup
                asyncio.get_running_loop().add_signal_handler(number, self._receive, number)
                signal.signal(number, partial(self._arrive, signal.getsignal(number)))

    @property
    def exit_status(self) -> int:
        return 128 + self.first if self.first else 0

    async def until_requested(self) -> int:
        await self.requested.wait()
        return self.exit_status

    async def until_forced(self) -> int:
        await self._forced.wait()
        return self.exit_status

    def wait_in_a_thread(self) -> None:
        """Returns at a signal, even if the event loop is blocked."""
        self._arrivals.get()

    def _arrive(self, loops_handler: Any, number: int, frame: object) -> None:
        self._arrivals.put(number)
        loops_handler(number, frame)

    def _receive(self, number: signal.Signals) -> None:
        if self.first and number == signal.SIGINT:
            self._forced.set()
        self.first = self.first or number
        self.requested.set()
