"""Calling a plain function from a coroutine as if there were no event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def outside_the_loop(call: Callable[[], T]) -> T:
    """It runs on this thread, for signals and debuggers, and may use `asyncio.run`. The loop waits for it."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[BaseException | None] = loop.create_future()
    results: list[T] = []

    def run() -> None:
        if ended.cancelled():
            return
        failure = None
        asyncio._set_running_loop(None)
        try:
            results.append(call())
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            failure = error  # as a result, because a future refuses to raise StopIteration
        finally:
            asyncio._set_running_loop(loop)
        if not ended.cancelled():  # by Ctrl-C
            ended.set_result(failure)

    loop.call_soon(run)
    if (error := await ended) is not None:
        raise error
    return results[0]
