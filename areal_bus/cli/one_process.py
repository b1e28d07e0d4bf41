"""A generator and a reward worker in this one process, for `eval` and `try`."""

import os
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from areal_bus.config.experts import ExpertsConfig
from areal_bus.config.schema import LoraConfig
from areal_bus.data.image_library import LocalImages
from areal_bus.engines.load import load_engine
from areal_bus.inputs import Inputs
from areal_bus.launch.placement import gpus_per_process
from areal_bus.models.source import context_tokens
from areal_bus.rewards.pool import GraderPool
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.services import load_chats, open_rollout
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.system.devices import visible_gpus
from areal_bus.system.threads import in_thread, race

T = TypeVar("T")


async def with_services(
    inputs: Inputs,
    pool: GraderPool,
    watchdog: Watchdog,
    work: Callable[[dict[str, RolloutServices]], Coroutine[Any, Any, T]],
    sources: Collection[str] | None = None,
) -> T:
    """`work` gets the services of `sources`, which by default are those of the evaluation sets.

    The user's code is loaded before the model, so that a mistake in it shows at once.
    """
    nothing_trains = {"lora": LoraConfig(), "experts": ExpertsConfig(compare_routing=False)}
    config, model = inputs.config.model_copy(update=nothing_trains), inputs.model
    sources = sources or set(map(config.data.source_of_eval_set, inputs.eval_sets))
    gpus = visible_gpus()[: config.generator.tensor_parallel]
    gpus_per_process("generator", config, gpus)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    pool.images = LocalImages(inputs.image)

    async def generate() -> T:
        await pool.ready.wait()
        async with open_rollout(config, watchdog, sources) as rollout:
            chats = await in_thread(load_chats, model, rollout.configs)
            engine, context = await load_engine(config, model, bool(gpus)), context_tokens(config, model)
            services = rollout.services_by_source(engine, chats, context, pool.grade, images=pool.images)
            return await race(engine.run(), work(services))

    return await race(pool.run(), generate())
