"""Work that runs beside the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class SerialThread:
    """One thread that runs calls in order.

    torch keeps its thread pool and CUDA device per thread, and SQLite its connection. Unlike an
    executor's, this thread does not hold the process open while a long step ends.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    async def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result: Future[T] = Future()
        self._calls.put((result, partial(function, *args, **kwargs)))
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            result, call = item
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(call())
                except BaseException as error:
                    result.set_exception(error)
            del item, result, call  # or the last call's tensors would live until the next


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    thread = SerialThread("background")
    try:
        return await thread(function, *args, **kwargs)
    finally:
        thread.close()


async def race(*loops: Coroutine[Any, Any, T]) -> T:
    """Run the loops until one returns or raises, and cancel the rest. Every failure is raised."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(loop) for loop in loops]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
    return done.pop().result()


async def for_ever(*loops: Coroutine[Any, Any, object]) -> NoReturn:
    """Run the loops, and keep waiting even after they have all returned. Raises if one of them raises."""
    async with asyncio.TaskGroup() as group:
        for loop in loops:
            group.create_task(loop)
    while True:
        await asyncio.Future[None]()
