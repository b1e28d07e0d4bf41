"""What only the vLLM engine has to get right. test_conformance.py has what every engine must."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import pytest_asyncio
from structlog.testing import capture_logs

from areal_bus import Config
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.errors import UserError
from areal_bus.launch.placement import local_plan
from tests.support.models import worst_logprob_gap
from tests.support.processes import alive, until

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm")]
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        engine = await load_engine(config, tiny_model, on_gpu=False)
    running = asyncio.create_task(engine.run())
    yield engine
    running.cancel()
    await asyncio.wait([running])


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

    async def watched(*arguments):
        async for result in generate(*arguments):
            kinds.add(type(result.outputs[0].logprobs).__name__)
            yield result

    monkeypatch.setattr(engine._llm, "generate", watched)
    answer = await engine.generate(ModelInput([3, 4]), Sampling(30, temperature))
    assert kinds == {"FlatLogprobs"}
    assert worst_logprob_gap([tiny_model], [3, 4], answer.ids, answer.logprobs, [0] * 30, temperature) < 1e-3


@in_the_engines_loop
async def test_a_full_cache_is_reported_once_and_a_swap_is_not_taken_for_one(engine, tiny_model):
    def answers(count):
        return asyncio.gather(
            *(engine.generate(ModelInput([3 + seed]), Sampling(300, seed=seed)) for seed in range(count))
        )

    with capture_logs() as logs:
        fitting = answers(2)
        for version in (1, 2):
            target = engine.sampled_tokens + 10
            while engine.sampled_tokens < target:
                await asyncio.sleep(0.001)
            await engine.swap(tiny_model, version)
        assert [set(answer.versions) for answer in await fitting] == [{0, 1, 2}] * 2
        assert not logs
        await answers(8)
    (warning,) = logs
    assert warning["log_level"] == "warning" and "generator.max_concurrent" in warning["event"]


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


GENERATOR = """
import sys, time
from pathlib import Path
from areal_bus import Config
from areal_bus.engines.vllm_engine import VllmEngine

engine = VllmEngine(Config.model_validate_json(sys.argv[1]), Path(sys.argv[2]), False, 100)
print("the engine is ready", flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("moment", ["core starting", "worker starting", "ready"])
def test_a_killed_generator_leaves_none_of_vllms_processes(tiny_model, tmp_path, moment):
    # The executor of tensor parallelism, whose workers are children of the core, with one worker.
    options = {"distributed_executor_backend": "mp", "kv_cache_memory_bytes": 1 << 24}
    config = config_for(tiny_model, generator={"engine": "vllm", "vllm": options})
    log, family = tmp_path / "log", []
    with log.open("w") as file:
        command = [sys.executable, "-c", GENERATOR, config.model_dump_json(), tiny_model]
        generator = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    def descendants():
        assert generator.poll() is None, log.read_text()
        return psutil.Process(generator.pid).children(recursive=True)

    def is_new_worker(process):
        parent = psutil.Process(process.ppid())
        return "EngineCore" in parent.name() and "--multiprocessing-fork" in process.cmdline()

    def is_time():
        for process in descendants():
            with suppress(psutil.NoSuchProcess):
                if moment == "core starting" and "EngineCore" in process.name():
                    return True
                if moment == "worker starting" and is_new_worker(process):
                    process.suspend()  # as if importing vLLM took for ever
                    return True
        return "the engine is ready" in log.read_text()

    try:
        until(is_time, 200)
        family = descendants()
        names = []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                names.append(process.name())
        assert any("EngineCore" in name for name in names)
        assert any("Worker" in name for name in names) == (moment == "ready")
        generator.kill()
        until(lambda: not alive(family), 20)
    finally:
        generator.kill()
        generator.wait()
        for process in alive(family):
            process.kill()


def test_the_readme_installs_the_versions_that_are_tested():
    readme = (ROOT / "README.md").read_text()
    installs = [line for line in readme.splitlines() if line.startswith("pip install")]
    assert installs and all("-c constraints.txt" in line for line in installs)
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    for name in ("torch", "transformers", "vllm"):
        assert f"{name}=={metadata.version(name).partition('+')[0]}" in pins
