"""One role process, started from this one."""

import asyncio
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NoReturn, Self

import psutil

from areal_bus.config.schema import BusConfig
from areal_bus.errors import UserError
from areal_bus.system.processes import python_module, signal_group, spawn
from areal_bus.system.threads import race

SUPERVISED = "AREAL_BUS_SUPERVISED"
DO_NOT_RESTART = 3  # the exit status of a `Fatal` error, under a supervisor only
_TAIL_BYTES = 16384


class Child:
    """Its output passes through this process, so that we can report its error even if the disk is full."""

    def __init__(self, name: str, process: Process, log: Path | None) -> None:
        self.name = name
        self.process = process
        self._log = log
        self._tail = b""
        self._froze = False

    @classmethod
    async def start(
        cls, name: str, arguments: Sequence[str], environment: Mapping[str, str], logs: Path | None
    ) -> Self:
        command = python_module("areal_bus", "run", *arguments)
        process = await spawn(
            command, {**environment, SUPERVISED: "1"}, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
        )
        return cls(name, process, logs / f"{name}.log" if logs else None)

    @property
    def status(self) -> int:
        return self.process.returncode or 0

    @property
    def should_restart(self) -> bool:
        return self.status not in (0, UserError.exit_status, DO_NOT_RESTART)

    @property
    def ending(self) -> str:
        if self._froze:
            return "was frozen, and so was killed"
        if self.status < 0:
            return f"was killed by {signal.Signals(-self.status).name}"
        return f"exited with status {self.status}"

    def failure_message(self) -> str:
        """Its own error message if it gave one, or else how it ended and the end of its output."""
        tail = "\n" + self._tail.decode(errors="replace").strip()
        if self.status > 0 and "\nerror: " in tail:
            return f"{self.name}: " + tail.rpartition("\nerror: ")[2]
        heading = f"{self.name} {self.ending}. The end of {self._log or 'its output'}:"
        return "\n".join([heading, *tail.strip().splitlines()[-15:]])

    def terminate(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.process.terminate()

    async def watch(self, bus: BusConfig) -> None:
        """Wait until it ends, and then kill whatever it started. Cancelling this kills it too."""
        copying = asyncio.create_task(self._copy_output())
        try:
            await race(self.process.wait(), self._kill_if_frozen(bus))
        finally:
            signal_group(self.process, signal.SIGKILL)
            await self.process.wait()
            with suppress(TimeoutError):  # something that it started may still hold the pipe
                await asyncio.wait_for(copying, 1)

    async def _copy_output(self) -> None:
        assert self.process.stdout
        while data := await self.process.stdout.read(_TAIL_BYTES):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            with (
                suppress(OSError),
                self._log.open("ab") if self._log else nullcontext(sys.stderr.buffer) as file,
            ):
                file.write(data)
                file.flush()

    async def _kill_if_frozen(self, bus: BusConfig) -> NoReturn:
        frozen_s = 0.0
        while True:
            await asyncio.sleep(bus.heartbeat_s)
            with suppress(psutil.Error):
                stopped = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
                frozen_s = frozen_s + bus.heartbeat_s if stopped else 0.0
            if frozen_s > bus.lease_s:
                self._froze = True
                signal_group(self.process, signal.SIGKILL)
