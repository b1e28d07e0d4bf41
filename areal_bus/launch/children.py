"""One role process, started from this one."""

import asyncio
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

import psutil

from areal_bus.config.schema import BusConfig
from areal_bus.errors import UserError
from areal_bus.launch import logs as log_files
from areal_bus.system.processes import has_a_pending_signal, python_module, signal_group, spawn
from areal_bus.system.threads import race

SUPERVISED = "AREAL_BUS_SUPERVISED"
DO_NOT_RESTART = 3  # the exit status of a `Fatal` error, under a supervisor only
_TAIL_BYTES = 16384
_CLEAN_UP_S = 5.0


class Child:
    """Its output passes through this process, so that we can report its error even if the disk is full."""

    def __init__(self, name: str, process: Process, log: Path | None) -> None:
        self.name = name
        self.process = process
        self._log = log
        self._tail = b""
        self.told_to_stop = asyncio.Event()
        self.left_early = False  # with status 0, as a user's `os._exit(0)` does
        self._killed_because: str | None = None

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
        return self.process.returncode or int(self.left_early)

    @property
    def should_restart(self) -> bool:
        return self.status not in (0, UserError.exit_status, DO_NOT_RESTART)

    @property
    def ending(self) -> str:
        if self._killed_because:
            return f"{self._killed_because}, and so was killed"
        if self.left_early:
            return "exited with status 0 while the run went on"
        if self.status < 0:
            return f"was killed by {signal.Signals(-self.status).name}"
        return f"exited with status {self.status}"

    @property
    def error(self) -> str | None:
        """Its own error message, if it gave one."""
        _, found, message = (b"\n" + self._tail.strip()).rpartition(b"\nerror: ")
        return message.decode(errors="replace") if found and self.status > 0 else None

    @property
    def cause(self) -> str:
        """Why it failed, in one line. A traceback ends with that."""
        lines = self._tail.decode(errors="replace").strip().splitlines()
        said = self.error or (lines[-1] if lines and self.status > 0 else None)
        return (said or f"it {self.ending}").splitlines()[0].rstrip(".")

    def failure_message(self) -> str:
        if self.error:
            return f"{self.name}: {self.error}"
        heading = f"{self.name} {self.ending}. The end of {self._log or 'its output'}:"
        return "\n".join([heading, *self._tail.decode(errors="replace").strip().splitlines()[-15:]])

    def terminate(self) -> None:
        self.told_to_stop.set()
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.process.terminate()
            signal_group(self.process, signal.SIGCONT)  # a suspended process gets no other signal

    def kill(self, because: str) -> None:
        if self.process.returncode is None:
            self._killed_because = because
            signal_group(self.process, signal.SIGKILL)

    async def watch(self, bus: BusConfig) -> None:
        """Wait until it ends, and then kill whatever it started. Cancelling this kills it too."""
        copying = asyncio.create_task(self._copy_output())
        try:
            await race(self.process.wait(), self._kill_if_frozen(bus))
        finally:
            signal_group(self.process, signal.SIGKILL)
            await self.process.wait()
            with suppress(TimeoutError):  # its reaper holds the pipe until its descendants are dead
                await asyncio.wait_for(copying, _CLEAN_UP_S)

    async def _copy_output(self) -> None:
        assert self.process.stdout
        while data := await self.process.stdout.read(_TAIL_BYTES):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            with suppress(OSError):
                if self._log:
                    log_files.append(self._log, data)
                else:
                    sys.stderr.buffer.write(data)
                    sys.stderr.buffer.flush()

    async def _kill_if_frozen(self, bus: BusConfig) -> NoReturn:
        frozen_s = 0.0
        while True:
            await asyncio.sleep(bus.heartbeat_s)
            with suppress(psutil.Error):
                stopped = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
                frozen_s = frozen_s + bus.heartbeat_s if stopped else 0.0
            if frozen_s and has_a_pending_signal(self.process.pid, signal.SIGTERM, signal.SIGINT):
                signal_group(self.process, signal.SIGCONT)  # or a restart would undo someone's order to stop
            elif frozen_s > bus.lease_s:
                self.kill("was frozen")
