"""The pool behind `asyncio.to_thread`, which calls that never return cannot use up."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
PLACES = min(32, (os.cpu_count() or 1) + 4)  # as in asyncio's own pool


class ThreadPool(ThreadPoolExecutor):
    """A thread cannot be ended. So a call that nobody awaits any more goes on, but gives up its place."""

    def __init__(self) -> None:
        super().__init__(sys.maxsize, "asyncio")
        self._places = asyncio.Semaphore(PLACES)  # an episode's clock stops while it queues for one

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        result: Future[T] = Future()  # never marked as running, so that it can always be cancelled

        def call() -> None:
            with suppress(InvalidStateError):
                try:
                    result.set_result(function(*arguments, **options))
                except BaseException as error:
                    result.set_exception(error)

        async def hold_a_place() -> None:
            async with self._places:
                ThreadPoolExecutor.submit(self, call)
                await asyncio.Future[None]()

        holding = asyncio.create_task(hold_a_place())
        holding.add_done_callback(lambda _: result.cancel())
        result.add_done_callback(lambda _: holding.get_loop().call_soon_threadsafe(holding.cancel))
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """asyncio would wait for every call as it closes the loop."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)
