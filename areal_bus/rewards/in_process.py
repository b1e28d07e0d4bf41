"""Grading in the caller's own process, so that a debugger in a reward function has the terminal."""

import asyncio
import traceback
from bdb import BdbQuit
from functools import partial
from typing import NoReturn

from areal_bus.config.schema import Config
from areal_bus.data.references import BadRow
from areal_bus.errors import UserError
from areal_bus.rewards.grader import Grader
from areal_bus.rewards.jobs import Fields, Job
from areal_bus.rewards.outside import outside_the_loop
from areal_bus.rewards.pool import GraderPool


class InProcessGrader(GraderPool):
    """It sets no limit on time or memory. Async rewards run on the caller's loop."""

    def __init__(self, config: Config, needs_sandbox: bool) -> None:
        super().__init__(config, needs_sandbox, size=1)

    async def run(self) -> NoReturn:
        grader = await outside_the_loop(partial(Grader, self._config, lambda _: None))
        in_turn, together = asyncio.Semaphore(1), asyncio.Semaphore(self._config.reward.concurrency)

        async def do(job: Job) -> None:
            async with together if set(job.fields.get("specs", ())) & {*self._async_specs} else in_turn:
                job.finish(await _reply(grader, job.fields))

        try:
            if self._needs_sandbox:
                grader.sandbox.start()
            self._async_specs = grader.async_specs
            self._has_loaded.set()
            self.ready.set()
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(do(await self._jobs.get()))
        finally:
            grader.sandbox.close()

    def _submit(self, job: Job, is_async: bool) -> asyncio.Future[Fields]:
        return super()._submit(job, is_async=False)


async def _reply(grader: Grader, job: Fields) -> Fields:
    try:
        return await grader.do(job)
    except (BadRow, UserError) as error:
        return {"error": str(error)}
    except BdbQuit:
        raise
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}
