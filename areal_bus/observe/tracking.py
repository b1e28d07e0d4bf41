"""The controller's trackers. Each is a process of its own, so that none can fail or hold up the run."""

import asyncio
import importlib.util
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import structlog

from areal_bus.config.schema import Config
from areal_bus.errors import describe
from areal_bus.store.folder import RunFolder
from areal_bus.system.processes import python_module, signal_group, spawn
from areal_bus.system.threads import for_ever, in_thread, race

log = structlog.get_logger()
CATCH_UP_S = 30.0  # for trackers to catch up when the run has ended
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 600.0


def missing_trackers(config: Config) -> Iterator[tuple[str, str]]:
    """Each tracker that is switched on but not installed, with advice for the user."""
    for name, is_on in config.track:
        if is_on and not importlib.util.find_spec(name):
            yield name, f"track.{name} does nothing until you install it: pip install {name}"


class Tracking:
    def __init__(self, config: Config) -> None:
        self._folder = RunFolder(config.output)
        self._failures = dict(missing_trackers(config))
        self._unfinished = {name for name, is_on in config.track if is_on} - self._failures.keys()
        self._ending, self._all_finished = asyncio.Event(), asyncio.Event()

    @property
    def warnings(self) -> list[str]:
        return list(self._failures.values())

    async def run(self) -> NoReturn:
        for warning in self.warnings:
            log.warning(warning)
        await for_ever(*map(self._supervise, sorted(self._unfinished)))

    async def finish(self) -> bool:
        """Give the trackers time to catch up. Returns whether the warnings have changed."""
        before = self.warnings
        self._ending.set()
        if self._unfinished:
            await _wait_at_most(CATCH_UP_S, self._all_finished)
        for name in self._unfinished:
            self._warn(name, f"it had not caught up {CATCH_UP_S:g} s after the run's end")
        return self.warnings != before

    async def _supervise(self, name: str) -> None:
        """Restart a tracker that fails, with back-off. It gets one last try when the run ends."""
        pause_s = _FIRST_PAUSE_S
        while True:
            is_last_try = self._ending.is_set()
            if await self._track(name) or is_last_try:
                break
            await _wait_at_most(pause_s, self._ending)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        self._unfinished.remove(name)
        if not self._unfinished:
            self._all_finished.set()

    async def _track(self, name: str) -> bool:
        """Run the tracker's process once. Returns whether it sent everything."""
        command = python_module("areal_bus.observe.trackers", name, str(self._folder.path))
        log_file = self._folder.logs / f"{name}.log"
        try:
            with log_file.open("ab") as output:
                process = await spawn(command, {}, stdin=PIPE, stdout=DEVNULL, stderr=output)
        except OSError as error:
            self._warn(name, describe(error))
            return False
        try:
            noticing = for_ever(self._notice_recovery(name))
            status = await race(process.wait(), self._close_stdin_at_the_end(process), noticing)
        finally:
            signal_group(process, signal.SIGKILL)
        if status:
            self._warn(name, f"its process ended with status {status}. See {log_file}")
        else:
            self._failures.pop(name, None)
        return not status

    async def _notice_recovery(self, name: str) -> None:
        """Withdraw the tracker's warning once it updates its bookmark, which shows that it works again."""

        def moved_at() -> int | None:
            with suppress(OSError):
                return self._folder.bookmark(name).stat().st_mtime_ns
            return None

        before = await in_thread(moved_at)
        while name in self._failures:
            await asyncio.sleep(1)
            if await in_thread(moved_at) != before:
                self._failures.pop(name, None)

    async def _close_stdin_at_the_end(self, process: Process) -> int:
        await self._ending.wait()
        assert process.stdin
        process.stdin.close()
        return await process.wait()

    def _warn(self, name: str, cause: str) -> None:
        self._failures[name] = f"the {name} tracker failed, which does not affect the run: {cause}"
        log.warning(self._failures[name])


async def _wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
