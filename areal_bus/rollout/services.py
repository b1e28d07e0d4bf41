"""Opening what a process needs before it can play episodes: the endpoint, and the configured workflows."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Engine
from areal_bus.events import Grade, Reply
from areal_bus.images import ImageStore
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

    configs: Mapping[str, Config]  # by source, like `workflows`
    workflows: Mapping[str, Workflow]
    endpoint: "Endpoint | None"
    watchdog: Watchdog | None

    def services(
        self,
        engine: Engine,
        chat: Chat,
        context_tokens: int,
        request: Callable[[Grade], Awaitable[Reply]],
        meter: Meter | None = None,
        source: str = "",
        images: ImageStore | None = None,
    ) -> RolloutServices:
        return RolloutServices(
            self.configs[source],
            engine,
            chat,
            self.workflows[source],
            context_tokens,
            request,
            meter or Meter(),
            watchdog=self.watchdog,
            endpoint=self.endpoint if _needs_the_endpoint(self.configs[source]) else None,
            images=images,
        )

    def services_by_source(
        self,
        engine: Engine,
        chats: Mapping[str, Chat],
        context_tokens: int,
        request: Callable[[Grade], Awaitable[Reply]],
        meter: Meter | None = None,
        images: ImageStore | None = None,
    ) -> dict[str, RolloutServices]:
        return {
            source: self.services(engine, chats[source], context_tokens, request, meter, source, images)
            for source in self.configs
        }


def load_chats(model: Path, configs: Mapping[str, Config]) -> dict[str, Chat]:
    """By source. Sources that apply the chat template alike share one, because each loads the tokenizer."""
    loaded: dict[str, Chat] = {}
    chats = {}
    for source, config in configs.items():
        key = json.dumps([config.data.chat_template, config.data.chat_template_args], sort_keys=True)
        if key not in loaded:
            loaded[key] = Chat(model, config.data, config.images)
        chats[source] = loaded[key]
    return chats


def _needs_the_endpoint(config: Config) -> bool:
    return bool(config.rollout.command) or config.rollout.workflow not in _NEED_NO_ENDPOINT


@asynccontextmanager
async def open_rollout(
    config: Config, watchdog: Watchdog | None = None, sources: Collection[str] | None = None
) -> AsyncIterator[Rollout]:
    """For `sources`, or else all. A workflow that several of them name is set up once."""
    configs = {name: own for name, own in config.configs_in_use.items() if sources is None or name in sources}
    async with AsyncExitStack() as stack:
        endpoint = None
        if any(map(_needs_the_endpoint, configs.values())):
            from areal_bus.rollout.endpoint.server import open_endpoint  # aiohttp is slow to import

            endpoint = await stack.enter_async_context(open_endpoint())
        opened: dict[str | None, Workflow] = {}  # None is the command
        workflows = {}
        for source, own in configs.items():
            spec = None if own.rollout.command else own.rollout.workflow
            if spec not in opened:
                opening = open_workflow(spec, watchdog) if spec else open_command(config, watchdog)
                opened[spec] = await stack.enter_async_context(opening)
            workflows[source] = opened[spec]
        yield Rollout(configs, workflows, endpoint, watchdog)
