"""Starting an environment library in a Python of its own, because its pins clash with ours or vLLM's."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import structlog

from areal_bus.errors import UserError
from areal_bus.system.processes import signal_group, spawn

_LONGEST_ENDING_S = 3.0  # `train` waits about 5 seconds for a generator
_HAS_LIBRARY = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def python_with(library: str, chosen: str | Path | None) -> str:
    """The user's choice, or else that of the folder LIBRARY in our virtual environment, or else our own."""
    folder = Path(sys.prefix, library)
    usual = folder / "bin" / "python" if folder.is_dir() else sys.executable
    python = shutil.which(Path(chosen or usual).expanduser())
    if not python:
        raise UserError(f"{chosen or usual}: no such program. It should be a Python that has {library}.")
    if subprocess.run([python, "-P", "-c", _HAS_LIBRARY, library], stdin=subprocess.DEVNULL).returncode:
        raise UserError(
            f"{python} does not have {library}. Install the [{library}] extra, or run `make {library}`, or "
            "give the workflow python=PATH, of a Python that has it."
        )
    return python


def search_path(folder: Path) -> dict[str, str]:
    """The variable that lets a process import the user's files in this folder."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@asynccontextmanager
async def running(
    command: Sequence[str], environment: Mapping[str, str], **streams: Any
) -> AsyncIterator[Process]:
    """Afterwards its process group is gone. If a role is killed instead, its reaper ends the process."""
    process = await spawn(command, environment, **streams)
    try:
        yield process
    finally:
        try:
            with suppress(ProcessLookupError):
                process.terminate()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_ENDING_S):
                    await process.wait()
        finally:
            signal_group(process, signal.SIGKILL)
        await process.wait()


class Restarted:
    """Keeps a process up, so that its crash costs only the episodes that it was playing.

    `live` starts the process, calls its argument once that is ready, and returns when it has died.
    """

    def __init__(self, live: Callable[[Callable[[], None]], Awaitable[None]]) -> None:
        self._live = live
        self._settled = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._keep_up())
        self._task.add_done_callback(lambda _: self._settled.set())
        try:
            await self.ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def ready(self) -> None:
        """Raises whatever kept the process from starting."""
        await self._settled.wait()
        if self._task.done():
            self._task.result()

    async def _keep_up(self) -> None:
        while True:
            await self._live(self._settled.set)
            self._settled.clear()
            structlog.get_logger().warning("the environment's process died, and is started again")
