"""Grading in the caller's own process, so that a debugger in a reward function has the terminal."""

import asyncio
import json
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from areal_bus.config.schema import Config
from areal_bus.data.references import BadRow
from areal_bus.errors import UserError
from areal_bus.rewards.grader import Grader
from areal_bus.rewards.pool import GraderPool

T = TypeVar("T")


class InProcessGrader(GraderPool):
    """It grades one request at a time, with no limit on time or memory."""

    def __init__(self, config: Config, needs_sandbox: bool) -> None:
        super().__init__(config, needs_sandbox, size=1)
        self._whole_config, self._needs_sandbox = config, needs_sandbox

    async def run(self) -> NoReturn:
        grader = await _outside_the_loop(partial(Grader, self._whole_config, lambda _: None))
        try:
            if self._needs_sandbox:
                grader.sandbox.start()
            self.ready.set()
            while True:
                job = await self._jobs.get()
                reply = await _outside_the_loop(partial(_reply, grader, job.line))
                if not job.reply.cancelled():
                    job.reply.set_result(reply)
        finally:
            grader.sandbox.close()


def _reply(grader: Grader, line: bytes) -> dict[str, Any]:
    try:
        return grader.do(json.loads(line))
    except (BadRow, UserError) as error:
        return {"error": str(error)}
    except BdbQuit:
        raise
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}


async def _outside_the_loop(call: Callable[[], T]) -> T:
    """As in a grader's process: on the main thread, for signals, and with no loop or task running."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        if result.cancelled():
            return
        asyncio._set_running_loop(None)
        try:
            value = call()
        except Exception as error:
            result.set_exception(error)
        else:
            if not result.cancelled():  # by Ctrl-C
                result.set_result(value)
        finally:
            asyncio._set_running_loop(loop)

    loop.call_soon(run)
    return await result
