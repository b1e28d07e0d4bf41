"""Role processes started from this one."""

import asyncio
import signal
from asyncio.subprocess import DEVNULL, STDOUT, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from areal_bus.launch.lifetime import python_module, signal_group, spawn

GRACE_S = 5.0


@dataclass
class Child:
    name: str
    process: Process
    log: Path | None
    log_start: int

    def last_words(self) -> str:
        """Its own error message if it gave one, or else how it ended and the end of its log."""
        status = self.process.returncode or 0
        how = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        if not self.log:
            return f"{self.name} {how}."
        with self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - 16384))
            tail = "\n" + file.read().decode(errors="replace").strip()
        if status > 0 and "\nerror: " in tail:
            return f"{self.name}: " + tail.rpartition("\nerror: ")[2]
        return "\n".join([f"{self.name} {how}. The end of {self.log}:", *tail.strip().splitlines()[-15:]])


class Children:
    """Leaving the `async with` block ends them all, with whatever they started."""

    def __init__(self, logs: Path | None = None) -> None:
        self.all: list[Child] = []
        self._logs = logs

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            for child in self.running():
                signal_group(child.process, signal.SIGTERM)
            await self.wait_for_all(GRACE_S)
        finally:
            for child in self.all:
                signal_group(child.process, signal.SIGKILL)
            await self.wait_for_all(GRACE_S)

    async def start(self, name: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Child:
        command = python_module("areal_bus", "run", *arguments)
        if self._logs is None:
            child = Child(name, await spawn(command, environment, stdin=DEVNULL), None, 0)
        else:
            path = self._logs / f"{name}.log"
            with path.open("ab") as log:
                start = log.tell()
                process = await spawn(command, environment, stdin=DEVNULL, stdout=log, stderr=STDOUT)
            child = Child(name, process, path, start)
        self.all.append(child)
        return child

    def running(self) -> list[Child]:
        return [child for child in self.all if child.process.returncode is None]

    async def wait_for_all(self, timeout_s: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for child in self.all:
                    await child.process.wait()
