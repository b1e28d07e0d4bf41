"""Running an engine in a test."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import pytest

from areal_bus.engines.load import load_engine
from tests.support.vllm_forks import spawning_by_fork

ON_VLLM = [pytest.mark.vllm, pytest.mark.xdist_group("vllm")]  # so that only one worker imports vLLM


async def start_engine(config, on_gpu=False, is_alone=bool):
    with spawning_by_fork() if config.generator.engine == "vllm" else nullcontext():
        return await load_engine(config, Path(config.model), on_gpu, is_alone)


@asynccontextmanager
async def running_engine(config, **options):
    engine = await start_engine(config, **options)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        yield engine
        running.cancel()


async def sample_more(engine, tokens):
    target = engine.sampled_tokens + tokens
    while engine.sampled_tokens < target:
        await asyncio.sleep(0.001)
