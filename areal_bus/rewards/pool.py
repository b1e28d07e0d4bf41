"""A pool of graders. One that hangs or dies is replaced, and only its own request goes ungraded."""

import asyncio
import json
from asyncio.subprocess import Process
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from areal_bus import users_code
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Grade, Score
from areal_bus.records import INT32
from areal_bus.rewards.frameworks import RewardInfo
from areal_bus.rewards.groups import finish_group
from areal_bus.rewards.processes import GraderProcesses
from areal_bus.system.devices import cores
from areal_bus.system.threads import for_ever
from areal_bus.users_modules import FrozenSources


class _Job(NamedTuple):
    line: bytes
    answers: int
    reply: asyncio.Future[dict[str, Any]]


class GraderPool:
    """Every grader runs the user's code as it was when the pool was made."""

    def __init__(self, config: Config, needs_sandbox: bool, size: int | None = None) -> None:
        self.size = size or config.reward.processes or min(max(cores() // 4, 1), 16)
        self.ready = asyncio.Event()
        self._processes = GraderProcesses(config, needs_sandbox)
        self._config = config.reward
        self._stall_s = config.bus.stall_s
        self._setup = config.model_dump_json(), needs_sandbox
        self._sources = FrozenSources.read(users_code.files_of(config, "reward"))
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue()

    async def run(self) -> NoReturn:
        """Nothing is graded unless this runs. Cancelling it kills the graders."""
        await for_ever(*(self._supervise_grader() for _ in range(self.size)))

    async def grade(self, request: Grade) -> Score:
        job = {"python": request.response} if request.run_as_python else _fields(request)
        return Score(key=request.key, **await self._ask(job, len(request.group or [request])))

    async def grade_group(self, requests: Sequence[Grade]) -> list[Score]:
        """Grade answers to one prompt, as a run does under `single_turn`."""
        alone = [self.grade(request.model_copy(update={"in_group": True})) for request in requests]
        return await finish_group(self._config, "", requests, await asyncio.gather(*alone), self.grade)

    async def describe(self, columns_json: str) -> list[RewardInfo]:
        """How each of the user's rewards is called on this row. None of them is run."""
        reply = await self._ask({"describe": True, "columns_json": columns_json})
        if "error" in reply:
            raise RunFailed(f"cannot tell how to call {self._config.function}: {reply['error']}")
        return [RewardInfo(*fields) for fields in reply["rewards"]]

    async def _ask(self, fields: dict[str, Any], answers: int = 1) -> dict[str, Any]:
        job = _Job(_line(fields), answers, asyncio.get_running_loop().create_future())
        self._jobs.put_nowait(job)
        return await job.reply

    async def _supervise_grader(self) -> None:
        while True:
            async with self._processes.one() as grader:
                assert grader.stdin
                grader.stdin.write(_line([*self._setup, self._sources]))
                while (reply := await _read(grader)) and "busy_s" in reply:
                    pass
                if reply is None and (excess := await self._processes.memory_problem(grader)):
                    raise UserError(f"loading {self._config.function} {excess}. Raise that limit.")
                if reply is None:
                    raise RunFailed(f"a grader died while it loaded {self._config.function}.")
                if "error" in reply:
                    raise UserError(reply["error"])
                # Only running the code shows all that it imports, for example after it has changed sys.path.
                self._sources = FrozenSources.read(list(map(Path, reply["imported"]))) | self._sources
                self.ready.set()
                await self._work_until_broken(grader)

    async def _work_until_broken(self, grader: Process) -> None:
        assert grader.stdin
        healthy = True
        while healthy:
            job = await self._jobs.get()
            if job.reply.cancelled():
                continue
            if grader.returncode is not None:  # it died while idle, which is no fault of this answer
                self._jobs.put_nowait(job)
                return
            allowed_s, limit_name = self._time_limit(job.answers)
            try:
                # The clock starts here, so time in the queue never counts against an answer.
                async with asyncio.timeout(allowed_s) as limit:
                    grader.stdin.write(job.line)
                    # A program has a limit of its own, and to exceed that is a wrong answer, not an error.
                    while (reply := await _read(grader)) and "busy_s" in reply:
                        limit.reschedule(asyncio.get_running_loop().time() + reply["busy_s"] + allowed_s)
                    excess = await self._processes.memory_problem(grader) if reply is None else None
                problem = f"grading {excess}" if excess else "the grader's process died"
            except TimeoutError:
                reply, problem = None, f"grading took over {limit_name}"
            healthy = reply is not None
            if not job.reply.cancelled():
                job.reply.set_result({"error": problem} if reply is None else reply)

    def _time_limit(self, answers: int) -> tuple[float, str]:
        """A group gets the time of all its answers, but not so much that its worker would seem stuck."""
        each_s, most_s = self._config.timeout_s, 0.9 * self._stall_s
        name = f"reward.timeout_s = {each_s:g} s"
        if answers == 1 or each_s >= most_s:
            return each_s, name
        if answers * each_s > most_s:
            return most_s, f"{most_s:g} s for a group, which is all that bus.stall_s allows"
        return answers * each_s, f"{name} for each of the group's {answers} answers"


def _fields(request: Grade) -> dict[str, Any]:
    fields = request.model_dump(exclude={"key", "raw_prompt_ids", "raw_response_ids", "group"})
    fields["prompt_ids"] = np.frombuffer(request.raw_prompt_ids, INT32).tolist()
    fields["response_ids"] = np.frombuffer(request.raw_response_ids, INT32).tolist()
    fields["group"] = [_fields(member) for member in request.group or ()]
    return fields


async def _read(grader: Process) -> dict[str, Any] | None:
    assert grader.stdout
    line = b""  # read in pieces, because a group's reply may exceed the stream's limit on a line
    while True:
        try:
            return dict(json.loads(line + await grader.stdout.readuntil()))
        except asyncio.LimitOverrunError as overrun:
            line += await grader.stdout.readexactly(overrun.consumed)
        except asyncio.IncompleteReadError:
            return None


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
