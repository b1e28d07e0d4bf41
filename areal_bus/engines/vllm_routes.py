"""Asking vLLM for the experts that it chose. Only its second model runner, which needs a GPU, gives them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import structlog

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Completion
from areal_bus.engines.routing import add_routing
from areal_bus.errors import RunFailed, UserError
from areal_bus.models.routes import expert_shape, routing_bytes

log = structlog.get_logger()
OPTION = "enable_return_routed_experts"
T = TypeVar("T")


def _why_no_routes(config: Config, on_gpu: bool) -> str | None:
    """What can be told without starting vLLM."""
    generator = config.generator
    if not on_gpu:
        return "vLLM gives its choice of experts only on a GPU"
    if generator.swap == "keep_cache" or generator.vllm.get("enable_prefix_caching") is False:
        setting = "swap" if generator.swap == "keep_cache" else "vllm.enable_prefix_caching"
        return f"vLLM records experts only with its prefix cache, which generator.{setting} turns off"
    return f"generator.vllm.{OPTION} is false" if generator.vllm.get(OPTION) is False else None


def require_routes(config: Config, on_gpu: bool) -> None:
    if config.experts.replay_routing and (reason := _why_no_routes(config, on_gpu)):
        raise _refusal(reason)


def _refusal(reason: str) -> UserError:
    return UserError(f"experts.replay_routing: {reason}. Set generator.engine=torch, or do without replay.")


class VllmRoutes:
    def __init__(self, config: Config, model: Path, on_gpu: bool) -> None:
        self.bytes_per_token = routing_bytes(config, model)
        self._shape, self._replays = expert_shape(model), config.experts.replay_routing
        if self.bytes_per_token and (reason := _why_no_routes(config, on_gpu)):
            self._do_without(reason)

    def start(self, start: Callable[[dict[str, Any]], T], arguments: dict[str, Any]) -> T:
        """Some of vLLM's kernels and settings exclude recording, which shows only when it starts."""
        if not self.bytes_per_token:
            return start(arguments)
        try:
            return start(arguments | {OPTION: True})
        except (ValueError, RuntimeError) as error:
            self._do_without(f"vLLM did not start with {OPTION} ({str(error).strip()})")
        return start(arguments)

    def add(self, completion: Completion, routes_NLK: Any) -> None:
        """vLLM gives a row for each token that it read after the prompt, with zeros for dense layers."""
        assert self._shape
        wanted = len(completion.ids) - 1  # it may have gone on past a stop string
        if wanted and (routes_NLK is None or len(routes_NLK) < wanted):
            raise RunFailed("vLLM left out some tokens' experts. Set experts.compare_routing=false.")
        if wanted:
            add_routing(
                completion, routes_NLK[:wanted, self._shape.layers], self._shape.experts, self._replays
            )

    def _do_without(self, reason: str) -> None:
        if self._replays:
            raise _refusal(reason)
        log.warning("the share of tokens that the trainer routes otherwise is not measured", reason=reason)
        self.bytes_per_token = 0
