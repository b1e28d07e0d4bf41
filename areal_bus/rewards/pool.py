"""A pool of graders. One that hangs or dies is replaced, and only its own request goes ungraded.

A *plain* grader does one job at a time. The calls of async rewards go to graders that hold many at once
(async_calls.py). A run that needs both has both kinds, so that a slow program never holds up a judge.
"""

import asyncio
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

from areal_bus import users_code
from areal_bus.config.schema import Config, RewardConfig
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Grade, Score
from areal_bus.images import ImageStore
from areal_bus.rewards.async_calls import AsyncCalls, Seat
from areal_bus.rewards.frameworks import RewardInfo
from areal_bus.rewards.groups import finish_group, joined
from areal_bus.rewards.images import WantedImages
from areal_bus.rewards.jobs import Fields, Job, fields_of, read, write
from areal_bus.rewards.processes import GraderProcesses
from areal_bus.system.devices import cores
from areal_bus.system.threads import for_ever
from areal_bus.users_modules import FrozenSources


class GraderPool:
    """Every grader runs the user's code as it was when the pool was made."""

    def __init__(
        self, config: Config, needs_sandbox: bool, size: int | None = None, images: ImageStore | None = None
    ) -> None:
        self.images = images
        self.size = size or config.reward.processes or min(max(cores() // 4, 1), 16)
        self.ready = asyncio.Event()
        self._processes = GraderProcesses(config, needs_sandbox)
        self._config, self._needs_sandbox = config, needs_sandbox
        self._rewards = {source: own.reward for source, own in config.source_configs.items()}
        self._wanted_images = {source: WantedImages(reward) for source, reward in self._rewards.items()}
        self._sources = FrozenSources.read(users_code.files_of(config, "reward"))
        self._jobs: asyncio.Queue[Job] = asyncio.Queue()
        self._has_a_plain_job = asyncio.Event()
        self._calls = AsyncCalls(self._processes, self.size, config.reward.concurrency)
        self._has_loaded = asyncio.Event()
        self._async_specs: list[str] = []  # only a grader can tell, because only it imports the rewards

    @property
    def concurrency(self) -> int:
        """The calls of async rewards that it may have in flight, which is 0 if it has no such reward."""
        return self._config.reward.concurrency if self._async_specs else 0

    @property
    def is_full(self) -> bool:
        return bool(self._calls.waiting) or not self._jobs.empty()

    async def run(self) -> NoReturn:
        """Nothing is graded unless this runs. Cancelling it kills the graders."""
        seats = self._calls.seats
        await for_ever(*map(self._supervise_grader, seats), *map(self._supervise_other_kind, seats))

    async def grade(self, request: Grade) -> Score:
        """Each async reward is a job of its own, and the other rewards together are one."""
        await self._has_loaded.wait()
        if not (config := self._rewards.get(request.task_source)):
            return Score(key=request.key, error=f'there is no source "{request.task_source}".')
        if request.run_as_python:
            job = self._job({"python": request.response}, config)
            return Score(key=request.key, **await self._submit(job, is_async=False))
        fields, answers = fields_of(request), len(request.group or [request])
        fields |= await self._wanted_images[request.task_source].fields(request.columns_json, self.images)
        replies = []
        if plain := [spec for spec in config.weights if spec not in self._async_specs]:
            replies.append(
                self._submit(self._job(fields | {"specs": plain}, config, answers), is_async=False)
            )
        for spec in config.weights:
            if spec not in plain:
                job = self._job(fields | {"specs": [spec]}, config, answers)
                job.waiting_s = config.judge_s if spec == "judge" else 0.0
                replies.append(self._submit(job, is_async=True))
        try:
            return joined(config, request.key, [Score(key=request.key, **await reply) for reply in replies])
        finally:
            for reply in replies:
                reply.cancel()

    async def grade_group(self, requests: Sequence[Grade]) -> list[Score]:
        """Grade answers to one prompt, as a run does under `single_turn`."""
        alone = [self.grade(request.model_copy(update={"in_group": True})) for request in requests]
        config = self._rewards.get(requests[0].task_source if requests else "", self._config.reward)
        return await finish_group(config, "", requests, await asyncio.gather(*alone), self.grade)

    async def describe(self, columns_json: str, source: str = "") -> list[RewardInfo]:
        """How each of the user's rewards is called on this row. None of them is run."""
        await self._has_loaded.wait()
        config = self._rewards[source]
        job = self._job({"describe": True, "columns_json": columns_json, "task_source": source}, config)
        if "error" in (reply := await self._submit(job, self._is_all_async)):
            raise RunFailed(f"cannot tell how to call {config.function}: {reply['error']}")
        return [RewardInfo(*fields) for fields in reply["rewards"]]

    @property
    def _is_all_async(self) -> bool:
        specs = {spec for config in self._rewards.values() for spec in config.weights}
        return not self._needs_sandbox and specs.issubset(self._async_specs)

    def _job(self, fields: Fields, config: RewardConfig, answers: int = 1) -> Job:
        """A group gets the time of all its answers, but not so much that its worker would seem stuck."""
        each_s, most_s = config.timeout_s, 0.9 * self._config.bus.stall_s
        name = f"reward.timeout_s = {each_s:g} s"
        if answers == 1 or each_s >= most_s:
            return Job(fields, each_s, name)
        if answers * each_s > most_s:
            return Job(fields, most_s, f"{most_s:g} s for a group, which is all that bus.stall_s allows")
        return Job(fields, answers * each_s, f"{name} for each of the group's {answers} answers")

    def _submit(self, job: Job, is_async: bool) -> asyncio.Future[Fields]:
        if is_async:
            self._calls.submit(job)
        else:
            self._jobs.put_nowait(job)
            self._has_a_plain_job.set()
        return job.reply

    async def _supervise_grader(self, seat: Seat) -> None:
        """It loads every reward, and is a plain grader unless they are all async."""
        while True:
            async with self._grader(None, self._needs_sandbox) as (grader, async_specs):
                if not self._has_loaded.is_set():
                    self._async_specs = async_specs
                    self._has_loaded.set()
                if self._is_all_async:
                    await self._hold_calls(seat, grader)
                    continue
                if not self._async_specs:
                    self.ready.set()
                await self._work_until_broken(grader)

    async def _supervise_other_kind(self, seat: Seat) -> None:
        await self._has_loaded.wait()
        while self._is_all_async:
            await self._has_a_plain_job.wait()  # a workflow may run a program all the same
            async with self._grader([], needs_sandbox=False) as (grader, _):
                await self._work_until_broken(grader)
        while self._async_specs:
            async with self._grader(self._async_specs, needs_sandbox=False) as (grader, _):
                await self._hold_calls(seat, grader)

    @asynccontextmanager
    async def _grader(
        self, specs: list[str] | None, needs_sandbox: bool
    ) -> AsyncIterator[tuple[Process, list[str]]]:
        """A grader that has loaded these rewards, or all of them, and those of them that are async."""
        function = self._config.reward.function
        async with self._processes.one() as grader:
            write(grader, [self._config.model_dump_json(), needs_sandbox, self._sources, specs])
            while (reply := await read(grader)) and "busy_s" in reply:
                pass
            if reply is None and (excess := await self._processes.memory_problem(grader)):
                raise UserError(f"loading {function} {excess}. Raise that limit.")
            if reply is None:
                raise RunFailed(f"a grader died while it loaded {function}.")
            if "error" in reply:
                raise UserError(reply["error"])
            # Only running the code shows all that it imports, for example after it has changed sys.path.
            self._sources = FrozenSources.read(list(map(Path, reply["imported"]))) | self._sources
            yield grader, reply["async_specs"]

    async def _hold_calls(self, seat: Seat, grader: Process) -> None:
        self.ready.set()
        await self._calls.work_until_broken(seat, grader)

    async def _work_until_broken(self, grader: Process) -> None:
        while True:
            job = await self._jobs.get()
            if job.reply.cancelled():
                continue
            if grader.returncode is not None:  # it died while idle, which is no fault of this answer
                self._jobs.put_nowait(job)
                return
            try:
                # The clock starts here, so time in the queue never counts against an answer.
                async with asyncio.timeout(job.limit_s) as limit:
                    write(grader, job.fields)
                    # A program has a limit of its own, and to exceed that is a wrong answer, not an error.
                    while (reply := await read(grader)) and "busy_s" in reply:
                        limit.reschedule(asyncio.get_running_loop().time() + reply["busy_s"] + job.limit_s)
                    if reply is None:
                        job.die(await self._processes.memory_problem(grader))
                        return
            except TimeoutError:
                job.time_out()
                return
            job.finish(reply)
