"""Starting the engine that a config asks for."""

from collections.abc import Callable
from pathlib import Path

from areal_bus.background import Lane
from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Engine
from areal_bus.launch.placement import choose_engine
from areal_bus.models.source import context_tokens


async def load_engine(
    config: Config, model: Path, on_gpu: bool, is_alone: Callable[[], bool] = bool
) -> Engine:
    """An engine that holds version 0. `is_alone` says when the trainer's cores are free."""
    lane = Lane("engine")
    return await lane(_build, config, model, on_gpu, lane, is_alone)


def _build(config: Config, model: Path, on_gpu: bool, lane: Lane, is_alone: Callable[[], bool]) -> Engine:
    # Imported here, on the lane, because it takes seconds and heartbeats must go on.
    context = context_tokens(config, model)
    if choose_engine(config.generator, on_gpu) == "vllm":
        from areal_bus.engines.vllm_engine import VllmEngine

        return VllmEngine(config, model, on_gpu, context)
    from areal_bus.engines.torch_engine import TorchEngine

    return TorchEngine(config, model, on_gpu, context, lane, is_alone)
