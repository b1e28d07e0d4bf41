"""Each shortcut gives what the plain way gives, or differs only as it says. Benchmarks are in tools/bench."""

import asyncio
import copy
import math
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import torch

from areal_bus import UserError, load_config
from areal_bus.engines.load import load_engine
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.engines.sampling import Generation, _draw, sample
from areal_bus.launch.placement import place_roles
from areal_bus.learning.learner import Learner
from areal_bus.models import onednn
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.system.devices import THREADS_ALONE
from tests.support.batches import learner_config
from tests.support.models import make_model, worst_logprob_gap
from tests.support.processes import until
from tests.support.runs import WORKERS, read_rows, succeed
from tools.bench.simulation.hardware import Engine, Job
from tools.bench.simulation.systems import Asynchronous

PROMPT = list(range(3, 20)) * 9  # longer than a block of vLLM's prefix cache


@asynccontextmanager
async def engine_with(model, *settings, is_alone=bool):
    config = load_config("quickstart", [f"model={model}", "dtype=float32", *settings])
    engine = await load_engine(config, model, False, is_alone)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        yield engine
        running.cancel()


def gap(folders, answer):
    return worst_logprob_gap(folders, PROMPT, answer.ids, answer.logprobs, answer.versions)


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_drawing_by_blocks_picks_the_token_that_one_running_sum_would(vocabulary):
    torch.manual_seed(0)
    logits = (4 * torch.randn(2000, vocabulary)).index_fill(1, torch.tensor([0, vocabulary - 1]), -math.inf)
    draws, probabilities = torch.rand(2000, 1, dtype=torch.float64), logits.softmax(-1)
    sums = probabilities.double().cumsum(-1)
    assert _draw(probabilities, draws)[0].equal(torch.searchsorted(sums, draws * sums[:, -1:], right=True))
    for edge in (0.0, 1 - 1e-16):
        assert probabilities.gather(1, _draw(probabilities, torch.full_like(draws, edge))[0]).min() > 0
    generations = [Generation((1,), Sampling(1, seed=seed)) for seed in range(2000)]
    sample(logits, generations, 0)
    ids, logprobs = (
        torch.tensor([getattr(each.completion, name) for each in generations]) for name in ("ids", "logprobs")
    )
    torch.testing.assert_close(logprobs, logits.log_softmax(-1).gather(1, ids), atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
async def test_kept_caches_affect_only_the_answers_that_were_running(tiny_model, tmp_path, engine):
    folders = {0: tiny_model, 1: make_model(tmp_path / "1", seed=1, tie_word_embeddings=True)}
    settings = f"generator.engine={engine}", "generator.swap=keep_cache", "rollout.max_new_tokens=900"
    async with engine_with(tiny_model, *settings) as running:
        spanning = asyncio.create_task(running.generate(ModelInput(PROMPT), Sampling(600)))
        while running.sampled_tokens < 3:
            await asyncio.sleep(0)
        await running.swap(folders[1], 1)
        later = await running.generate(ModelInput(PROMPT), Sampling(10))
        assert set((await spanning).versions) == {0, 1}
    assert gap(folders, later) < 1e-3 < gap(folders, await spanning)


def test_a_generator_that_drains_interrupts_no_answer(run):
    run.finish("generator={swap: drain, max_concurrent: 12}", "rollout.max_new_tokens=150", "train.steps=8")
    assert not any(row["interrupted"] for row in run.metrics()) and run.worst_logprob_gap() < 1e-3
    assert max(max(row["versions"]) for row in run.rollouts()) >= 5


async def test_int8_stays_near_each_version_and_far_from_the_other(tmp_path):
    folders = {version: make_model(tmp_path / str(version), "qwen2", seed=version) for version in (0, 1)}
    async with engine_with(folders[0], "generator.int8=true") as engine:
        before = await engine.generate(ModelInput(PROMPT), Sampling(30))
        await engine.swap(folders[1], 1)
        after = await engine.generate(ModelInput(PROMPT), Sampling(30))
    assert (
        all(1e-4 < gap(folders, each) < 0.2 for each in (before, after)) and gap({1: folders[0]}, after) > 1
    )


@pytest.mark.parametrize(
    "generator", ["{int8: true, engine: vllm}", "{swap: keep_cache, vllm: {enable_prefix_caching: true}}"]
)
def test_options_that_would_undo_each_other_are_refused(generator):
    with pytest.raises(UserError, match=r"int8|keep_cache"):
        load_config("quickstart", [f"generator={generator}"])


def test_generators_hear_when_the_trainer_waits(run, command):
    controller = run.controller()
    tap = command("tap", run.folder.path, "--json", "--quiet")  # without resent reports
    until(lambda: tap.out)
    succeed([controller, tap, *(run.worker(role) for role in WORKERS)])
    waits = None
    for event in read_rows(tap.out):
        waits = event["waits"] if event["event"] == "TrainerWaits" else waits
        assert waits is not True or event["event"] != "StepDone"
    assert waits is True


async def test_a_generator_borrows_cores_only_while_the_trainer_waits(tiny_model, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    trainer, generator, _ = place_roles(load_config("quickstart"), [], 4)
    assert (trainer.threads, generator.threads, generator.environment[THREADS_ALONE]) == (4, 2, "4")
    monkeypatch.setenv(THREADS_ALONE, "2")
    waits = [True]
    async with engine_with(tiny_model, is_alone=lambda: waits[0]) as engine:
        for waits[0], threads in ((True, 2), (False, 1)):
            assert gap({0: tiny_model}, await engine.generate(ModelInput(PROMPT), Sampling(4))) < 1e-4
            assert await engine._lane(torch.get_num_threads) == threads


def test_the_simulated_engine_takes_as_long_as_its_rounds_added_one_by_one():
    job, lengths = Job(), [300, 1000, 4000]
    engine, expected, speed = Engine(job), 0.0, job.peak_bytes_per_s * job.decode_efficiency
    engine.add(0, lengths, "")
    for position in range(max(lengths)):
        count = sum(length > position for length in lengths)
        expected += (
            2 * job.parameters + count * position * job.cache_bytes_per_token
        ) / speed + count * job.forward_s(1)
    for _ in lengths:
        engine.pop(now := engine.next_end())
    assert now == pytest.approx(expected, rel=1e-4)


def test_the_simulation_obeys_each_straggler_policy():
    job = Job(batch_size=8, group_size=2, median=1000, longest=30_000, sigma=1.5)
    wait, drop, keep = (Asynchronous(job, 6, 2, 1, each).run(2, 20) for each in ("wait", "drop", "keep"))
    assert wait.largest_lag == drop.largest_lag == 1 < keep.largest_lag
    assert wait.dropped == keep.dropped == 0 < drop.dropped and keep.tokens_per_s > wait.tokens_per_s


def test_a_step_on_two_threads_gives_the_same_weights_each_time(tmp_path):
    model = make_model(tmp_path, hidden_size=128, intermediate_size=512)  # wide enough to be split up
    answers = [
        Answer.of(PROMPT[n:], [-3.0] * len(PROMPT[n:]), [0] * len(PROMPT[n:]), n % 2.0) for n in range(8)
    ]
    learners = [Learner(learner_config(model), model, on_gpu=False) for _ in range(2)]
    torch.set_num_threads(2)
    try:
        for learner in learners:
            assert learner.step([Group(raw_prompt_ids=pack_ids(PROMPT), answers=answers)])["grad_norm"] > 0
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, *(each.pretrained.parameters() for each in learners)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(1, 37), (5,), (1, 0)])
def test_onednn_gives_a_linear_layers_own_outputs_and_gradients(monkeypatch, rows, bias, frozen):
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    torch.manual_seed(0)
    plain = torch.nn.Linear(256, 320, bias=bias).requires_grad_(not frozen)
    ours = copy.deepcopy(plain)
    onednn.take_over_linear_layers(ours)
    inputs, results = torch.randn(*rows, 512)[..., ::2].requires_grad_(), []
    for layer in (plain, ours):
        with torch.profiler.profile() as profile:
            outputs = layer(inputs)
        used = any("_linear_pointwise" in each.name for each in profile.events())
        assert used == (layer is ours and inputs.numel() > 0)
        wanted = [inputs] if frozen else [inputs, *layer.parameters()]
        results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), wanted)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


MANY_SHAPES = """
from areal_bus.system.devices import keep_freed_memory
keep_freed_memory()
import psutil, torch
from areal_bus.models import onednn
onednn.is_faster, layer, sizes = lambda: True, torch.nn.Linear(512, 512), []
for tokens in range(400, 100, -1):
    onednn.linear(layer, torch.ones(tokens, 512, requires_grad=True)).sum().backward()
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[20])
"""


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.mkldnn.is_available(), reason="oneDNN")
def test_a_cpu_trainers_memory_does_not_grow_with_the_shapes_that_it_has_seen():
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES])) < 10e6
