"""Opening what a process needs before it can play episodes: the endpoint, and the configured workflow."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Engine
from areal_bus.events import Grade, Reply
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.command.workflow import open_command
from areal_bus.rollout.episode import RolloutServices, Workflow
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.rollout.workflows import open_workflow
from areal_bus.system.meter import Meter

if TYPE_CHECKING:
    from areal_bus.rollout.endpoint.server import Endpoint

_NEED_NO_ENDPOINT = ("single_turn", "retry", "python_tool")


@dataclass(frozen=True)
class Rollout:
    """It is opened before the engine is loaded, so that a mistake in the user's code is found at once."""

    config: Config
    workflow: Workflow
    endpoint: "Endpoint | None"
    watchdog: Watchdog | None

    def services(
        self,
        engine: Engine,
        chat: Chat,
        context_tokens: int,
        request: Callable[[Grade], Awaitable[Reply]],
        meter: Meter | None = None,
    ) -> RolloutServices:
        return RolloutServices(
            self.config,
            engine,
            chat,
            self.workflow,
            context_tokens,
            request,
            meter or Meter(),
            watchdog=self.watchdog,
            endpoint=self.endpoint,
        )


@asynccontextmanager
async def open_rollout(config: Config, watchdog: Watchdog | None = None) -> AsyncIterator[Rollout]:
    settings, endpoint = config.rollout, None
    async with AsyncExitStack() as stack:
        if settings.command or settings.workflow not in _NEED_NO_ENDPOINT:
            from areal_bus.rollout.endpoint.server import open_endpoint  # aiohttp is slow to import

            endpoint = await stack.enter_async_context(open_endpoint())
        opening = (
            open_command(config, watchdog) if settings.command else open_workflow(settings.workflow, watchdog)
        )
        yield Rollout(config, await stack.enter_async_context(opening), endpoint, watchdog)
