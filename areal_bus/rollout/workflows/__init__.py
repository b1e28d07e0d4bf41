"""Workflows: coroutines that drive one `Episode` and return its reward.

Each file NAME.py in this folder is a value of `rollout.workflow`, and defines the workflow NAME. One that
needs set-up and tear-down is a callable object that is also an async context manager.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import structlog

from areal_bus import extensions, users_code
from areal_bus.errors import UserError
from areal_bus.rollout.episode import Workflow
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.system.threads import in_thread


@asynccontextmanager
async def open_workflow(spec: str, watchdog: Watchdog | None = None) -> AsyncIterator[Workflow]:
    """Load a workflow and set it up, once for all the episodes of this process."""
    watchdog = watchdog if users_code.is_users(spec) else None
    set_up = watchdog.set_up().run if watchdog else _unwatched

    async def tear_down(*error: Any) -> Any:
        run = watchdog.tear_down().run if watchdog else _unwatched
        return await run(partial(workflow.__aexit__, *error))

    async with AsyncExitStack() as stack:
        if watchdog:
            await stack.enter_async_context(watchdog.running())
        workflow = await set_up(partial(_load, spec))
        if isinstance(workflow, AbstractAsyncContextManager):
            await set_up(workflow.__aenter__)
            stack.push_async_exit(tear_down)
        try:
            yield workflow
        except asyncio.CancelledError:  # this is how a run ends, so the workflow is told of no error
            try:
                await stack.aclose()
            except Exception:
                structlog.get_logger().exception("the workflow's tear-down failed")
            raise


async def _load(spec: str) -> Any:
    if users_code.is_users(spec):
        workflow = await in_thread(users_code.load, spec, "rollout.workflow")
    else:
        workflow = getattr(extensions.load("workflow", spec), spec)
    if inspect.isfunction(workflow) and not inspect.iscoroutinefunction(workflow):
        raise UserError(f"rollout.workflow: {spec} must be an `async def` that takes an episode.")
    return workflow


async def _unwatched(start: Callable[[], Awaitable[Any]]) -> Any:
    return await start()
