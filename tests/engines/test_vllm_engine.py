"""What only the vLLM engine has to get right. test_conformance.py has what every engine must."""

import asyncio
import inspect
import multiprocessing
import os
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import pytest_asyncio
import torch
from structlog.testing import capture_logs

from areal_bus import Config
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.engines.vllm_nucleus import replace_ranks, size_from
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch.placement import local_plan
from tests.learning.test_top_p import plain_nucleus
from tests.support.engines import ON_VLLM, sample_more, start_engine
from tests.support.models import plain_model, worst_logprob_gap
from tests.support.processes import alive, until
from tests.support.vllm_forks import spawning_by_fork

ROOT = Path(__file__).parents[2]
pytestmark = ON_VLLM
in_the_engines_loop = pytest.mark.asyncio(loop_scope="module")


def config_for(model, **settings):
    defaults = {"data": {"train": "unused"}, "generator": {"engine": "vllm"}}
    return Config(model=str(model), output="unused", dtype="float32", **defaults | settings)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny_model):
    """Its cache holds about 1,000 tokens, and it leaves the prefill budget to vLLM, as on a GPU."""
    options = {"block_size": 128, "num_gpu_blocks_override": 9}
    options |= {"enable_chunked_prefill": True, "max_num_batched_tokens": None}
    config = config_for(
        tiny_model,
        rollout={"max_prompt_tokens": 100, "max_new_tokens": 400},
        generator={"engine": "vllm", "vllm": options},
    )
    engine = await start_engine(config)
    running = asyncio.create_task(engine.run())
    yield engine
    running.cancel()
    await asyncio.wait([running])


def test_the_gpus_sampler_reports_sizes_too_and_a_true_rank_is_never_taken_for_one(monkeypatch):
    """Its kernels need a GPU, so only the function that it calls for logprobs has a stand-in."""
    from vllm.v1.outputs import LogprobsTensors
    from vllm.v1.sample.sampler import Sampler
    from vllm.v1.worker.gpu.sample import sampler

    for name in ("gather_logprobs", "gather_specific_token_logprobs"):  # so that they are put back
        monkeypatch.setattr(Sampler, name, vars(Sampler)[name])
    assert "compute_topk_scores" in sampler.Sampler.__call__.__code__.co_names
    assert next(iter(inspect.signature(sampler.compute_topk_scores).parameters)) == "logits"
    monkeypatch.setattr(
        sampler, "compute_topk_scores", lambda *_: LogprobsTensors(0, 0, torch.tensor([1, 1]))
    )
    replace_ranks()
    gathered = sampler.compute_topk_scores(torch.tensor([[1.0, 2.0, 0.0], [0.0, 0.0, 3.0]]).log(), 0)
    assert [size_from(rank) for rank in gathered.selected_token_ranks.tolist()] == [2, 1]
    with pytest.raises(RunFailed, match="did not report"):
        size_from(1)


@in_the_engines_loop
async def test_it_prefills_as_much_at_once_as_vllm_does_for_offline_work(engine):
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    budgets, _ = AsyncEngineArgs.get_batch_defaults(world_size=1)
    assert engine._llm.scheduler_config.max_num_batched_tokens == budgets[UsageContext.LLM_CLASS] > 2048


@in_the_engines_loop
@pytest.mark.parametrize("temperature", [0.5, 2.0])
async def test_logprobs_come_as_one_flat_list_and_are_right(engine, tiny_model, monkeypatch, temperature):
    generate, kinds = engine._llm.generate, set()

    async def watched(*arguments, **options):
        async for result in generate(*arguments, **options):
            kinds.add(type(result.outputs[0].logprobs).__name__)
            yield result

    monkeypatch.setattr(engine._llm, "generate", watched)
    answer = await engine.generate(ModelInput([3, 4]), Sampling(30, temperature))
    assert kinds == {"FlatLogprobs"}
    assert worst_logprob_gap([tiny_model], [3, 4], answer.ids, answer.logprobs, [0] * 30, temperature) < 1e-3


@in_the_engines_loop
async def test_a_full_cache_is_reported_once_and_a_swap_is_not_taken_for_one(engine, tiny_model):
    def answers(count, length):
        return asyncio.gather(
            *(engine.generate(ModelInput([3 + seed]), Sampling(length, seed=seed)) for seed in range(count))
        )

    with capture_logs() as logs:
        fitting = answers(2, 300)
        for version in (1, 2):
            await sample_more(engine, 10)
            await engine.swap(tiny_model, version)
        assert [set(answer.versions) for answer in await fitting] == [{0, 1, 2}] * 2
        assert not logs
        await answers(8, 140)  # each needs a second block
    (warning,) = logs
    assert warning["log_level"] == "warning" and "generator.max_concurrent" in warning["event"]


@in_the_engines_loop
async def test_each_token_keeps_its_nucleus_through_a_swap_and_a_full_cache(engine, tiny_model, monkeypatch):
    monkeypatch.setattr(engine._preemptions, "record", (preemptions := []).append)
    samplings = [Sampling(140, seed=seed, top_p=0.8, counts_nucleus=True) for seed in range(8)]
    running = asyncio.gather(*(engine.generate(ModelInput([3]), sampling) for sampling in samplings))
    await sample_more(engine, 40)
    await engine.swap(tiny_model, engine.version + 1)
    answers = await running
    assert preemptions and any(len(set(answer.versions)) == 2 for answer in answers)
    for answer in answers:
        logits = plain_model(tiny_model)(torch.tensor([[3, *answer.ids]])).logits[0, :-1]
        found = plain_nucleus(logits, answer.ids, answer.nucleus_sizes).tolist()
        assert answer.logprobs == pytest.approx(found, abs=1e-3)


@in_the_engines_loop
async def test_a_request_that_should_stop_is_aborted_in_vllms_core(engine, monkeypatch):
    core, aborted = engine._llm.engine_core, []
    abort = core.abort_requests_async
    monkeypatch.setattr(core, "abort_requests_async", lambda ids: aborted.extend(ids) or abort(ids))
    answer = await engine.generate(ModelInput([3]), Sampling(400, should_stop=lambda ids: len(ids) == 2))
    assert len(answer.ids) == 2 and len(aborted) == 1 and not engine.busy


@in_the_engines_loop
async def test_the_engine_explains_a_temperature_that_vllm_does_not_take(engine):
    with pytest.raises(UserError, match=r"generator\.engine=torch"):
        await engine.generate(ModelInput([3]), Sampling(1, 2.5))


@pytest.mark.parametrize("section", ["rollout", "eval"])
def test_a_temperature_above_2_is_refused_before_the_start_and_only_for_vllm(tiny_model, section):
    hot = {section: {"temperature": 2.5}, "data": {"train": "unused", "eval": "unused"}}
    with pytest.raises(UserError, match=rf"{section}\.temperature is 2\.5.*generator\.engine=torch"):
        local_plan(config_for(tiny_model, **hot), gpus=[])
    _, notes = local_plan(config_for(tiny_model, **hot, generator={"engine": "auto"}), gpus=[])
    assert "torch engine" in notes[0]


def test_the_temperature_of_an_evaluation_that_never_runs_is_not_refused(tiny_model):
    _, notes = local_plan(config_for(tiny_model, eval={"temperature": 2.5}), gpus=[])
    assert "vllm engine" in notes[0]


def test_options_pass_through_and_it_takes_a_share_of_the_free_memory(tiny_model):
    from areal_bus.engines.vllm_engine import engine_arguments

    def arguments(free_share=None, **options):
        return engine_arguments(
            config_for(tiny_model, generator={"vllm": options}), tiny_model, 100, free_share
        )

    assert arguments(max_num_seqs=7)["max_num_seqs"] == 7
    assert arguments(free_share=0.5)["gpu_memory_utilization"] == pytest.approx(0.45)
    with pytest.raises(UserError, match='Did you mean "enforce_eager"'):
        arguments(enforce_eagre=True)
    with pytest.raises(UserError, match="logprobs_mode cannot be set"):
        arguments(logprobs_mode="raw_logprobs")


def start_a_generator(config, moment, reached):
    """The process that gets to that moment creates the file `reached`, and goes no further."""
    from vllm.v1.engine.core import EngineCoreProc

    from areal_bus.engines.vllm_engine import VllmEngine

    def hang(*_, **__):
        reached.touch()
        time.sleep(600)

    def hang_if_a_worker():
        if os.getppid() != generator:
            hang()  # as if importing vLLM took for ever

    os.setsid()
    generator = os.getpid()
    if moment == "core starting":
        EngineCoreProc.__init__ = hang
    elif moment == "worker starting":
        os.register_at_fork(after_in_child=hang_if_a_worker)
    hang(VllmEngine(config, Path(config.model), False, 100))


@pytest.mark.parametrize(
    ("moment", "processes"), [("core starting", 1), ("worker starting", 2), ("ready", 2)]
)
def test_a_killed_generator_leaves_none_of_vllms_processes(tiny_model, tmp_path, moment, processes):
    # The executor of tensor parallelism, whose workers are children of the core, with one worker.
    options = {"distributed_executor_backend": "mp", "kv_cache_memory_bytes": 1 << 24}
    config = config_for(tiny_model, generator={"engine": "vllm", "vllm": options})
    reached, family = tmp_path / "reached", []
    generator = multiprocessing.get_context("spawn").Process(
        target=start_a_generator, args=(config, moment, reached)
    )
    with spawning_by_fork():
        generator.start()
    try:
        until(lambda: reached.exists() or not generator.is_alive())
        assert generator.is_alive()
        family = psutil.Process(generator.pid).children(recursive=True)
        assert len(alive(family)) == processes
        generator.kill()
        until(lambda: not alive(family), 20)
    finally:
        generator.kill()
        generator.join()
        for process in alive(family):
            process.kill()


def test_the_readme_installs_the_versions_that_are_tested():
    readme = (ROOT / "README.md").read_text()
    installs = [line for line in readme.splitlines() if line.startswith("pip install")]
    assert installs and all("-c constraints.txt" in line for line in installs)
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    for name in ("torch", "transformers", "vllm"):
        assert f"{name}=={metadata.version(name).partition('+')[0]}" in pins
