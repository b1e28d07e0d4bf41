"""Requests to stop. The first is for an orderly end, and Ctrl-C after it for an end at once."""

import asyncio
import signal


class StopSignals:
    """A repeated SIGTERM changes nothing: schedulers signal every process, and supervisors pass it on too."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.asked = asyncio.Event()
        self._insisted = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # honour nohup
                asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    @property
    def exit_status(self) -> int:
        return 128 + self.first if self.first else 0

    async def until_asked(self) -> int:
        await self.asked.wait()
        return self.exit_status

    async def until_insisted(self) -> int:
        await self._insisted.wait()
        return self.exit_status

    def _receive(self, number: signal.Signals) -> None:
        if self.first and number == signal.SIGINT:
            self._insisted.set()
        self.first = self.first or number
        self.asked.set()
