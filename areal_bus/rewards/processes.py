"""Starting and ending the processes of a pool's graders."""

import asyncio
import json
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from areal_bus.config.schema import Config
from areal_bus.rewards.keeper import OUT_OF_MEMORY
from areal_bus.rewards.printed import PrintedText
from areal_bus.system.descendants import kill_descendants
from areal_bus.system.processes import python_module, signal_group, spawn

_LONGEST_ENDING_S = 10.0


class GraderProcesses:
    """Each `Process` is a grader's keeper, and has the grader's streams."""

    def __init__(self, config: Config, needs_sandbox: bool) -> None:
        self._memory_mb = config.reward.memory_mb
        # A program and its tests have a limit of their own, and to exceed that is a wrong answer.
        self._sandbox_mb = 2 * config.sandbox.memory_mb if needs_sandbox else 0
        self._printed = PrintedText()
        self._keepers: set[int] = set()
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Process]:
        """A grader. Afterwards neither it nor any process that it started is left."""
        limits = json.dumps([os.getpid(), self._memory_mb and self._memory_mb + self._sandbox_mb])
        command = python_module("areal_bus.rewards.grader", limits)
        async with self._starting:
            keeper = await spawn(command, {"OMP_NUM_THREADS": "1"}, stdin=PIPE, stdout=PIPE, stderr=PIPE)
            self._keepers.add(keeper.pid)
        assert keeper.stderr
        printing = asyncio.create_task(self._printed.pass_on(keeper.stderr))
        cleaning_up = asyncio.create_task(self._clean_up_after(keeper))
        try:
            yield keeper
        finally:
            await _end(keeper)
            await cleaning_up
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await printing

    async def memory_problem(self, keeper: Process) -> str | None:
        """For a grader that has ended: whether its memory was the reason."""
        if await keeper.wait() != OUT_OF_MEMORY:
            return None
        return f"used more memory than reward.memory_mb = {self._memory_mb}"

    async def _clean_up_after(self, keeper: Process) -> None:
        status = await keeper.wait()
        signal_group(keeper, signal.SIGKILL)  # at once, because the system may give its id out again
        self._keepers.remove(keeper.pid)
        if status < 0:  # it could not end its processes. We can, if we have called `adopt_orphans`.
            async with self._starting:  # or a keeper that is just starting would look like an orphan
                kill_descendants(spare=self._keepers)


async def _end(keeper: Process) -> None:
    if keeper.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(keeper.pid, signal.SIGTERM)
            os.kill(keeper.pid, signal.SIGCONT)
    try:
        async with asyncio.timeout(_LONGEST_ENDING_S):
            await keeper.wait()
    except TimeoutError:
        signal_group(keeper, signal.SIGKILL)
