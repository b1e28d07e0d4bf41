"""Ending a trainer that hangs in a step, a write or a collective, while its heartbeats go on.

A rank that waits in a collective cannot tell a slow peer from a stuck one. So the ranks pool their counts,
and all of them exit when none has advanced.
"""

import asyncio
import faulthandler
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed
from areal_bus.schedule.symptoms import COUNTDOWN
from areal_bus.schedule.training import stop_patience_s
from areal_bus.system.data_flow import DataFlow
from areal_bus.system.threads import SerialThread, race

_HEARTBEATS_TO_REPORT = 5  # for the other ranks to print their stacks too, before our exit restarts them
_NAMED_AFTER_S = 20.0  # without progress, in `status`


class Counts(NamedTuple):
    work: int = 0  # layers, micro-batches, and heartbeats in which data moved
    waiting: int = 0  # heartbeats spent waiting for something that has its own time limit


class Watchdog:
    def __init__(self, config: Config, is_leaving: Callable[[], bool]) -> None:
        self.progress = 0
        self.pool: Callable[[Sequence[int]], Sequence[int]] = lambda _: Counts()
        """Adds to the team's counts, and returns their totals."""
        self._config, self._is_leaving = config, is_leaving
        self._flow = DataFlow()
        self._waits = self._waited = 0
        self._team = Counts()
        self._stalled_s = 0.0

    def advance(self) -> None:
        """From any thread. A race may lose a count, but never a change."""
        self.progress += 1

    def warnings(self) -> list[str]:
        limit_s = self._config.bus.stall_s
        if self._stalled_s <= min(_NAMED_AFTER_S, limit_s / 4):
            return []
        stalled = f"it has made no progress for {self._stalled_s:.0f} s"
        return [f"{stalled}. It is {COUNTDOWN} {limit_s:g} s (bus.stall_s), and prints its stacks."]

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time in here is not a hang, unless another thread is moving data."""
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1

    @contextmanager
    def moving_data(self) -> Iterator[None]:
        """In the thread that loads or writes."""
        with self._flow.in_this_thread():
            yield
        self.advance()

    async def run(self) -> NoReturn:
        setting, limit_s = await race(self._until_stalled(), self._pool_counts())
        faulthandler.dump_traceback()
        await asyncio.sleep(_HEARTBEATS_TO_REPORT * self._config.bus.heartbeat_s)
        raise RunFailed(
            f"the trainer has made no progress for {setting} = {limit_s:g} s. "
            "Its log has the stack of each thread."
        )

    async def _until_stalled(self) -> tuple[str, float]:
        """Counts heartbeats, not seconds, so that a pause of the whole process is not taken for a hang."""
        bus, patience_s = self._config.bus, stop_patience_s(self._config)
        leaving_s = 0.0
        work, waiting = (0, 0), (0, 0)
        while self._stalled_s <= bus.stall_s:
            await asyncio.sleep(bus.heartbeat_s)
            self.progress += self._flow.has_moved()
            self._waited += bool(self._waits) and not self._flow.is_watching
            has_worked = work != (self.progress, self._team.work)
            has_waited = waiting != (self._waited, self._team.waiting)
            work, waiting = (self.progress, self._team.work), (self._waited, self._team.waiting)
            stalled_s = 0.0 if has_worked or has_waited else self._stalled_s + bus.heartbeat_s
            # A rank that was told to end does not wait long for a controller either.
            leaving_s = leaving_s + bus.heartbeat_s if self._is_leaving() and not has_worked else 0.0
            if leaving_s > patience_s and patience_s < bus.stall_s:
                return "recovery.stop_timeout_s", patience_s
            self._stalled_s = max(stalled_s, leaving_s)
        return "bus.stall_s", bus.stall_s

    async def _pool_counts(self) -> NoReturn:
        """In a thread, because a frozen rank 0 never replies."""
        thread, shared = SerialThread("watchdog"), Counts()
        while True:
            await asyncio.sleep(self._config.bus.heartbeat_s)
            own = Counts(self.progress, self._waited)
            changes = [int(now != before) for now, before in zip(own, shared, strict=True)]
            self._team, shared = Counts(*await thread(self.pool, changes)), own
