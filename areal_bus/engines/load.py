"""Starting the engine that a config asks for."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from areal_bus import extensions
from areal_bus.config.schema import Config, GeneratorConfig
from areal_bus.engines.protocol import Engine, Merging
from areal_bus.engines.vllm_options import check_temperature
from areal_bus.engines.vllm_routes import require_routes
from areal_bus.errors import UserError
from areal_bus.models.source import context_tokens
from areal_bus.system.devices import use_expandable_segments
from areal_bus.system.threads import SerialThread


async def load_engine(
    config: Config, model: Path, on_gpu: bool, is_alone: Callable[[], bool] = bool
) -> Engine:
    """An engine that holds version 0. `is_alone` says when the trainer's cores are free."""
    thread = SerialThread("engine")
    name = choose_engine(config.generator, on_gpu)
    if on_gpu and name == "torch":
        use_expandable_segments()  # or retained turns would pin the freed memory that a growing cache needs
    # Imported on the thread, because it takes seconds and heartbeats must go on.
    module = await thread(extensions.load, "engine", name)
    context = context_tokens(config, model)
    engine: Engine = await thread(module.create, config, model, on_gpu, context, thread, is_alone)
    if isinstance(engine, Merging):
        await engine.load_first_adapter()
    return engine


def choose_engine(config: GeneratorConfig, on_gpu: bool) -> str:
    if config.int8 and on_gpu:
        raise UserError("generator.int8 is for the torch engine on a CPU, and this generator has a GPU.")
    if config.engine == "vllm" and not _has_vllm():
        raise UserError(
            "generator.engine is vllm, which is not installed. Install the [vllm] extra, or use torch."
        )
    return _wanted_engine(config, on_gpu)


def _wanted_engine(config: GeneratorConfig, on_gpu: bool) -> str:
    automatic = "vllm" if on_gpu and _has_vllm() else "torch"
    return automatic if config.engine == "auto" else config.engine


def vllm_context(config: Config, model: Path, on_gpu: bool) -> int | None:
    """The length for which vLLM is set up, or None if the run has another engine."""
    if _wanted_engine(config.generator, on_gpu) != "vllm":
        return None
    chosen = config.generator.vllm.get("max_model_len")
    return chosen if isinstance(chosen, int) and chosen > 0 else context_tokens(config, model)


def _has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def check_temperatures(config: Config, on_gpu: bool) -> None:
    """Refuse a temperature, or a top-p or replay in training, that the run's engine does not support."""
    if _wanted_engine(config.generator, on_gpu) == "vllm":  # it may not be installed on a login node
        check_temperature(config.rollout.temperature, "rollout.temperature")
        require_routes(config, on_gpu)
        if config.data.eval_sets:
            check_temperature(config.eval_temperature, "eval.temperature")
        if config.rollout.top_p < 1 and config.generator.vllm.get("speculative_config"):
            raise UserError(
                "rollout.top_p needs the size of each token's nucleus, which vLLM cannot report with "
                "generator.vllm.speculative_config. Remove one of the two."
            )
