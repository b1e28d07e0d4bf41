"""Each shortcut gives what the plain way gives, or differs only as it says. Benchmarks are in tools/bench."""

import asyncio

import pytest
import torch

from areal_bus import load_config
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.launch.placement import place_roles
from areal_bus.system.devices import THREADS_ALONE
from tests.support.engines import ON_VLLM, running_engine, sample_more
from tests.support.models import make_model, worst_logprob_gap

PROMPT = list(range(3, 20)) * 9  # longer than a block of vLLM's prefix cache


def engine_with(model, *settings, **options):
    return running_engine(
        load_config("quickstart", [f"model={model}", "dtype=float32", *settings]), **options
    )


def gap(folders, answer):
    return worst_logprob_gap(folders, PROMPT, answer.ids, answer.logprobs, answer.versions)


@pytest.mark.parametrize(("engine", "length"), [("torch", 60), pytest.param("vllm", 600, marks=ON_VLLM)])
async def test_kept_caches_affect_only_the_answers_that_were_running(tiny_model, tmp_path, engine, length):
    """vLLM decodes in a process of its own, so its answer must be long enough to outlast a slow swap."""
    folders = {0: tiny_model, 1: make_model(tmp_path / "1", seed=1, tie_word_embeddings=True)}
    settings = f"generator.engine={engine}", "generator.swap=keep_cache", "rollout.max_new_tokens=900"
    async with engine_with(tiny_model, *settings) as running:
        spanning = asyncio.create_task(running.generate(ModelInput(PROMPT), Sampling(length)))
        await sample_more(running, 3)
        await running.swap(folders[1], 1)
        later = await running.generate(ModelInput(PROMPT), Sampling(10))
        assert set((await spanning).versions) == {0, 1}
    assert gap(folders, later) < 1e-3 < gap(folders, await spanning)


@pytest.mark.slow
async def test_int8_stays_near_each_version_and_far_from_the_other(tmp_path):
    folders = {version: make_model(tmp_path / str(version), "qwen2", seed=version) for version in (0, 1)}
    async with engine_with(folders[0], "generator.int8=true") as engine:
        before = await engine.generate(ModelInput(PROMPT), Sampling(30))
        await engine.swap(folders[1], 1)
        after = await engine.generate(ModelInput(PROMPT), Sampling(30))
    assert (
        all(1e-4 < gap(folders, answer) < 0.2 for answer in (before, after))
        and gap({1: folders[0]}, after) > 1
    )


async def test_a_generator_borrows_cores_only_while_the_trainer_waits(tiny_model, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    trainer, generator, _ = place_roles(load_config("quickstart"), [], 4)
    assert (trainer.threads, generator.threads, generator.environment[THREADS_ALONE]) == (4, 2, "4")
    monkeypatch.setenv(THREADS_ALONE, "2")
    waits = [True]
    async with engine_with(tiny_model, is_alone=lambda: waits[0]) as engine:
        for waits[0], threads in ((True, 2), (False, 1)):
            assert gap({0: tiny_model}, await engine.generate(ModelInput(PROMPT), Sampling(4))) < 1e-4
            assert await engine._thread(torch.get_num_threads) == threads
