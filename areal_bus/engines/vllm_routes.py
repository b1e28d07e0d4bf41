"""Asking vLLM for the experts that it chose. Only its second model runner, which needs a GPU, gives them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import structlog

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Completion
from areal_bus.engines.routing import add_routing
from areal_bus.errors import RunFailed, UserError
from areal_bus.models.routes import ExpertShape, expert_shape, routing_bytes
from areal_bus.system.processes import REPLACES_A_DEAD_PROCESS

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
    """Without replay the routes only feed a metric, so whatever goes wrong with them, the run goes on."""

    def __init__(self, config: Config, model: Path, on_gpu: bool) -> None:
        require_routes(config, on_gpu)
        self.bytes_per_token = routing_bytes(config, model)
        self._shape, self._replays = expert_shape(model), config.experts.replay_routing
        reason = _why_no_routes(config, on_gpu)
        # A fault in recording kills vLLM's engine, and would kill each one that came after it.
        if REPLACES_A_DEAD_PROCESS in os.environ and not (self._replays or config.generator.vllm.get(OPTION)):
            reason = reason or f"this generator replaces one that died, perhaps of vLLM's {OPTION}"
        if self.bytes_per_token and reason:
            self._do_without(reason)

    def start(self, start: Callable[[dict[str, Any]], T], arguments: dict[str, Any]) -> T:
        """Some of vLLM's kernels and settings exclude recording, which shows only when it starts."""
        if not self.bytes_per_token:
            return start(arguments)
        try:
            return start(arguments | {OPTION: True})
        except Exception as error:
            reason = f"vLLM did not start with {OPTION} ({str(error).strip()})"
            if self._replays and isinstance(error, ValueError):  # it refuses the settings
                raise _refusal(reason) from None
            if self._replays:  # its worker failed, and may not fail again
                log.warning(f"vLLM did not start with {OPTION}, which experts.replay_routing needs")
                raise
        started = start(arguments)  # if this fails too, recording was not the cause
        self._do_without(reason)
        return started

    def add(self, completion: Completion, routes_NLK: Any) -> None:
        """vLLM gives a row for each token that it read after the prompt, with zeros for dense layers."""
        wanted = len(completion.ids) - 1  # it may have gone on past a stop string
        if not (wanted and self._shape and self.bytes_per_token):
            return
        layers, experts, _ = self._shape
        if not (fault := _fault(routes_NLK, wanted, self._shape)):
            add_routing(completion, routes_NLK[:wanted, layers], experts, self._replays)
        elif self._replays:
            raise RunFailed(f"{fault}. Set generator.engine=torch, or experts.replay_routing=false.")
        else:
            self._do_without(fault)

    def _do_without(self, reason: str) -> None:
        log.warning("the share of tokens that the trainer routes otherwise is not measured", reason=reason)
        self.bytes_per_token = 0


def _fault(routes_NLK: Any, wanted: int, shape: ExpertShape) -> str | None:
    if routes_NLK is None or len(routes_NLK) < wanted:
        return "vLLM left out some tokens' experts"
    _, layers, chosen = routes_NLK.shape
    if layers <= max(shape.layers) or chosen != shape.chosen or routes_NLK[:wanted].max() >= shape.experts:
        return "vLLM's routes do not fit the model's layers and experts"
    return None
