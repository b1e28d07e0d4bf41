"""A pool of graders. One that hangs or dies is replaced, and only its own answer goes ungraded."""

import asyncio
import json
import signal
from asyncio.subprocess import PIPE, Process
from typing import Any, NoReturn

import numpy as np

from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Grade, Score
from areal_bus.records import INT32
from areal_bus.system.devices import cores
from areal_bus.system.processes import python_module, signal_group, spawn
from areal_bus.system.threads import for_ever

ScoreFields = dict[str, Any]  # the fields of a `Score`


class GraderPool:
    def __init__(self, config: Config, needs_sandbox: bool, size: int | None = None) -> None:
        self.size = size or config.reward.processes or min(max(cores() // 4, 1), 16)
        self.ready = asyncio.Event()
        self._config = config.reward
        self._setup_line = _line([config.model_dump_json(), needs_sandbox])
        self._jobs: asyncio.Queue[tuple[bytes, asyncio.Future[ScoreFields]]] = asyncio.Queue()

    async def run(self) -> NoReturn:
        """Nothing is graded unless this runs. Cancelling it kills the graders."""
        await for_ever(*(self._supervise_grader() for _ in range(self.size)))

    async def grade(self, request: Grade) -> Score:
        job: dict[str, Any] = {"python": request.response}
        if not request.run_as_python:
            job = request.model_dump(include={"response", "columns_json", "prompt", "reasoning_opened"})
            job["prompt_ids"] = np.frombuffer(request.raw_prompt_ids, INT32).tolist()
            job["response_ids"] = np.frombuffer(request.raw_response_ids, INT32).tolist()
        result: asyncio.Future[ScoreFields] = asyncio.get_running_loop().create_future()
        self._jobs.put_nowait((_line(job), result))
        return Score(key=request.key, **await result)

    async def _supervise_grader(self) -> None:
        command = python_module("areal_bus.rewards.grader")
        while True:
            grader = await spawn(command, {"OMP_NUM_THREADS": "1"}, stdin=PIPE, stdout=PIPE)
            try:
                assert grader.stdin
                grader.stdin.write(self._setup_line)
                while (reply := await _read(grader)) and "busy_s" in reply:
                    pass
                if reply is None:
                    raise RunFailed(f"a grader died while it loaded {self._config.function}.")
                if "error" in reply:
                    raise UserError(reply["error"])
                self.ready.set()
                await self._work_until_broken(grader)
            finally:
                signal_group(grader, signal.SIGKILL)
                await grader.wait()

    async def _work_until_broken(self, grader: Process) -> None:
        assert grader.stdin
        healthy = True
        while healthy:
            line, result = await self._jobs.get()
            if result.cancelled():
                continue
            if grader.returncode is not None:  # it died while idle, which is no fault of this answer
                self._jobs.put_nowait((line, result))
                return
            try:
                # The clock starts here, so time in the queue never counts against an answer.
                async with asyncio.timeout(self._config.timeout_s) as limit:
                    grader.stdin.write(line)
                    # A program has a limit of its own, and to exceed that is a wrong answer, not an error.
                    while (reply := await _read(grader)) and "busy_s" in reply:
                        now = asyncio.get_running_loop().time()
                        limit.reschedule(now + reply["busy_s"] + self._config.timeout_s)
                problem = "the grader's process died"
            except TimeoutError:
                reply, problem = None, f"grading took over reward.timeout_s = {self._config.timeout_s:g} s"
            healthy = reply is not None
            if not result.cancelled():
                result.set_result({"error": problem} if reply is None else reply)


async def _read(grader: Process) -> dict[str, Any] | None:
    assert grader.stdout
    line = await grader.stdout.readline()
    return json.loads(line) if line.endswith(b"\n") else None


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
