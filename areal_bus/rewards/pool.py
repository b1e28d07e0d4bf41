"""A pool of graders. One that hangs or dies is replaced, and only its own answer goes ungraded."""

import asyncio
import json
import signal
from asyncio.subprocess import PIPE, Process
from typing import Any, NamedTuple, NoReturn

from areal_bus.background import race
from areal_bus.config.schema import RewardConfig
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch.devices import cores
from areal_bus.launch.lifetime import python_module, signal_group, spawn


class Verdict(NamedTuple):
    reward: float | None = None
    error: str | None = None


class GraderPool:
    def __init__(self, config: RewardConfig) -> None:
        self.size = config.processes or min(max(cores() // 4, 1), 16)
        self.ready = asyncio.Event()
        self._config = config
        self._jobs: asyncio.Queue[tuple[bytes, asyncio.Future[Verdict]]] = asyncio.Queue()

    async def run(self) -> NoReturn:
        """Nothing is graded unless this runs. Cancelling it kills the graders."""
        await race(*(self._keep_a_grader() for _ in range(self.size)))
        raise AssertionError("graders are kept for ever")

    async def grade(self, response: str, columns_json: str) -> Verdict:
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._jobs.put_nowait((json.dumps([response, columns_json]).encode() + b"\n", verdict))
        return await verdict

    async def _keep_a_grader(self) -> None:
        command = python_module("areal_bus.rewards.grader", self._config.function)
        while True:
            grader = await spawn(command, {"OMP_NUM_THREADS": "1"}, stdin=PIPE, stdout=PIPE)
            try:
                greeting = await _read(grader)
                if greeting is None:
                    raise RunFailed(f"a grader died while it loaded {self._config.function}.")
                if "error" in greeting:
                    raise UserError(greeting["error"])
                self.ready.set()
                await self._work_until_broken(grader)
            finally:
                signal_group(grader, signal.SIGKILL)
                await grader.wait()

    async def _work_until_broken(self, grader: Process) -> None:
        assert grader.stdin
        healthy = True
        while healthy:
            line, verdict = await self._jobs.get()
            if verdict.cancelled():
                continue
            if grader.returncode is not None:  # it died while idle, which is no fault of this answer
                self._jobs.put_nowait((line, verdict))
                return
            try:
                # The clock starts here, so time in the queue never counts against an answer.
                async with asyncio.timeout(self._config.timeout_s):
                    grader.stdin.write(line)
                    reply = await _read(grader)
                problem = "the grader's process died"
            except TimeoutError:
                reply, problem = None, f"grading took over reward.timeout_s = {self._config.timeout_s:g} s"
            healthy = reply is not None
            if not verdict.cancelled():
                verdict.set_result(Verdict(error=problem) if reply is None else Verdict(**reply))


async def _read(grader: Process) -> dict[str, Any] | None:
    assert grader.stdout
    line = await grader.stdout.readline()
    return json.loads(line) if line.endswith(b"\n") else None
