"""Workflows: coroutines that drive one `Episode` and return its reward.

Each file NAME.py in this folder is a value of `rollout.workflow`, and defines the workflow NAME. One that
needs set-up and tear-down is a callable object that is also an async context manager.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

import structlog

from areal_bus import extensions, users_code
from areal_bus.errors import UserError
from areal_bus.rollout.episode import Workflow
from areal_bus.system.threads import in_thread


@asynccontextmanager
async def open_workflow(spec: str) -> AsyncIterator[Workflow]:
    """Load a workflow and set it up, once for all the episodes of this process."""
    if users_code.is_users(spec):
        workflow = await in_thread(users_code.load, spec, "rollout.workflow")
    else:
        workflow = getattr(extensions.load("workflow", spec), spec)
    if inspect.isfunction(workflow) and not inspect.iscoroutinefunction(workflow):
        raise UserError(f"rollout.workflow: {spec} must be an `async def` that takes an episode.")
    async with AsyncExitStack() as stack:
        if isinstance(workflow, AbstractAsyncContextManager):
            await stack.enter_async_context(workflow)
        try:
            yield workflow
        except asyncio.CancelledError:  # this is how a run ends, so the workflow is told of no error
            try:
                await stack.aclose()
            except Exception:
                structlog.get_logger().exception("the workflow's tear-down failed")
            raise
