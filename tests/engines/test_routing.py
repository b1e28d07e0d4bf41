"""What engines record of the experts that they choose, and how it reaches the trainer."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from areal_bus import Config
from areal_bus.engines.load import check_temperatures
from areal_bus.engines.protocol import Completion, ModelInput, Sampling
from areal_bus.engines.routing import bytes_recorded
from areal_bus.engines.vllm_routes import OPTION, VllmRoutes
from areal_bus.errors import RunFailed, UserError
from areal_bus.models.causal import CausalModel
from areal_bus.models.routes import fingerprints, require_replayable, routing_bytes
from areal_bus.records import ROUTING, Answer
from areal_bus.store.rollouts import read_batch
from areal_bus.system.processes import REPLACES_A_DEAD_PROCESS
from tests.support.engines import running_engine, sample_more
from tests.support.experts import FAMILIES, checkpoint, completion_with, plain_experts_model, plain_routes
from tests.support.runs import questions

PROMPTS = [[5, 9, 12, 7], [5, 9, 12, 7], [8], [30, 31, 32, 33, 34, 35, 36, 37, 38, 39]]
REPLAY = {"replay_routing": True}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Three of its four layers have experts."""
    return checkpoint("deepseek_v3", tmp_path_factory.mktemp("deepseek"))


def config_for(model, **sections):
    return Config(model=str(model), output="unused", data={"train": "unused"}, dtype="float32", **sections)


def generate(engine, length, **options):
    samplings = [Sampling(length - seed, seed=seed, **options) for seed in range(len(PROMPTS))]
    return asyncio.gather(*map(engine.generate, map(ModelInput, PROMPTS), samplings))


@pytest.mark.parametrize(
    ("name", "packs"),
    [
        ("deepseek_v3", True),
        ("qwen3_moe", False),
        *(pytest.param(name, True, marks=pytest.mark.families) for name in FAMILIES if name != "deepseek_v3"),
    ],
)
async def test_each_token_has_the_route_of_the_version_that_sampled_it(tmp_path, monkeypatch, name, packs):
    folders = [checkpoint(name, tmp_path / str(seed), seed) for seed in range(2)]
    if not packs:
        monkeypatch.setattr(CausalModel, "try_flash_attention", lambda model, *_: model.stop_packing())
    async with running_engine(config_for(folders[0], experts=REPLAY)) as engine:
        running = generate(engine, 40, records_routing=True)
        await sample_more(engine, 12)
        await engine.swap(folders[1], 1)
        completions = await running
    models = [plain_experts_model(folder) for folder in folders]
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert set(completion.versions[1:]) == {0, 1}
        by_version = np.stack([plain_routes(model, prompt, completion.ids) for model in models])
        expected = by_version[completion.versions, np.arange(len(completion.ids))]
        found = np.frombuffer(completion.routes, np.uint8).reshape(expected[1:].shape)
        assert (np.sort(found) == expected[1:]).all()
        assert completion.routing == completion_with(completion.ids, expected).routing
        assert engine.routing_bytes == 4 + expected[0].size


async def test_without_replay_only_fingerprints_are_kept_and_only_when_asked(deepseek):
    async with running_engine(config_for(deepseek)) as engine:
        asked, others = await asyncio.gather(generate(engine, 4, records_routing=True), generate(engine, 6))
    assert engine.routing_bytes == 4 and not any(completion.routes for completion in asked)
    assert [np.count_nonzero(completion.routing) for completion in asked] == [3, 2, 1, 0]
    assert not any(completion.routing for completion in others)


def test_fingerprints_tell_apart_routes_that_differ_in_one_expert():
    chance = np.random.default_rng(0)
    routes, ids = chance.integers(0, 128, (5000, 48, 8)), chance.integers(0, 150_000, 5000)
    others = routes.copy()
    others[:, 7, 0] = (others[:, 7, 0] + 1) % 128
    first, second = fingerprints(ids, routes, 128), fingerprints(ids, others, 128)
    assert (first != second).mean() > 0.999 and (first == first.astype(np.float32)).all()
    assert (first % 256 != second % 256).mean() == pytest.approx(1 / 48, rel=0.3)


def test_routes_that_do_not_match_their_fingerprints_are_no_answer():
    answer = Answer.of([1, 2, 3], [0.0] * 3, [0] * 3, 1.0).with_array(ROUTING, [0, 300, 301])
    Answer.model_validate(answer.model_dump() | {"raw_routes": b"1234"})
    with pytest.raises(ValidationError, match="routes do not match"):
        Answer.model_validate(answer.model_dump() | {"raw_routes": b"123"})


def test_replay_is_refused_where_it_cannot_work(deepseek, tiny_model):
    with pytest.raises(UserError, match="has no experts"):
        require_replayable(config_for(tiny_model, experts=REPLAY), tiny_model)
    large = {"group_size": 256, "max_new_tokens": 16000}
    with pytest.raises(UserError, match=r"adds 10 bytes to each token.*Lower rollout\.group_size"):
        require_replayable(config_for(deepseek, experts=REPLAY, rollout=large), deepseek)
    assert routing_bytes(config_for(deepseek, rollout=large), deepseek) == 0  # it still trains
    with pytest.raises(UserError, match="this engine does not say"):
        bytes_recorded(SimpleNamespace(), config_for(deepseek, experts=REPLAY))
    check_temperatures(config_for(deepseek, experts=REPLAY, generator={"engine": "vllm"}), True)
    for on_gpu, swap, words in ((False, "recompute", "only on a GPU"), (True, "keep_cache", "prefix cache")):
        config = config_for(deepseek, experts=REPLAY, generator={"engine": "vllm", "swap": swap})
        with pytest.raises(UserError, match=words):
            check_temperatures(config, on_gpu)


def test_vllms_rows_lose_their_dense_layers_and_the_tokens_past_a_stop(deepseek):
    routes = VllmRoutes(config_for(deepseek, experts=REPLAY), deepseek, on_gpu=True)
    assert routes.start(dict, {"seed": 1}) == {"seed": 1, OPTION: True}
    rows = np.random.default_rng(0).integers(0, 4, (6, 4, 2), np.uint8)
    completion = Completion([4, 5, 6, 7], [-3.0] * 4, [0] * 4)
    routes.add(completion, rows)
    assert completion == completion_with(completion.ids, [rows[0, 1:], *rows[:3, 1:]])
    with pytest.raises(RunFailed, match="left out"):
        routes.add(completion, rows[:2])


def test_a_vllm_that_cannot_record_starts_without_unless_routes_are_replayed(deepseek):
    def start(arguments):
        if OPTION in arguments:
            raise ValueError("no such kernel")
        return "started"

    routes = VllmRoutes(config_for(deepseek), deepseek, on_gpu=True)
    with capture_logs() as logs:
        assert routes.start(start, {}) == "started" and not routes.bytes_per_token
    assert "no such kernel" in logs[0]["reason"]
    with pytest.raises(UserError, match=r"experts\.replay_routing.*no such kernel"):
        VllmRoutes(config_for(deepseek, experts=REPLAY), deepseek, on_gpu=True).start(start, {})


@pytest.mark.parametrize("sections", [{}, {"experts": REPLAY}], ids=["compared", "replayed"])
def test_a_start_that_fails_for_another_reason_can_be_tried_again_with_routes(deepseek, sections):
    def start(arguments):
        raise RuntimeError("out of memory")

    routes = VllmRoutes(config_for(deepseek, **sections), deepseek, on_gpu=True)
    with pytest.raises(RuntimeError, match="out of memory"):
        routes.start(start, {})
    assert routes.start(dict, {}) == {OPTION: True}


@pytest.mark.parametrize(
    "rows",
    [
        None,
        *(np.zeros(shape, np.uint8) for shape in [(2, 4, 2), (3, 3, 2), (3, 4, 3)]),
        np.full((3, 4, 2), 255),
    ],
    ids=["none", "few tokens", "few layers", "other top k", "no such expert"],
)
def test_wrong_routes_from_vllm_cost_only_the_metric_unless_they_are_replayed(deepseek, rows):
    routes, completion = VllmRoutes(config_for(deepseek), deepseek, on_gpu=True), Completion([4, 5, 6, 7])
    with capture_logs() as logs:
        routes.add(completion, rows)
        routes.add(completion, rows)
    assert len(logs) == 1 and not completion.routing
    with pytest.raises(RunFailed, match=r"experts\.replay_routing=false"):
        VllmRoutes(config_for(deepseek, experts=REPLAY), deepseek, on_gpu=True).add(completion, rows)


def test_a_generator_that_replaces_a_dead_one_records_only_if_that_was_asked_for(deepseek, monkeypatch):
    def records(**sections):
        return OPTION in VllmRoutes(config_for(deepseek, **sections), deepseek, on_gpu=True).start(dict, {})

    assert records()
    monkeypatch.setenv(REPLACES_A_DEAD_PROCESS, "1")
    assert not records() and records(experts=REPLAY) and records(generator={"vllm": {OPTION: True}})


@pytest.mark.vllm
@pytest.mark.families
def test_eval_needs_no_routes_from_the_engine_of_a_run_that_replays_them(run, tmp_path):
    model, settings = checkpoint("qwen3_moe", tmp_path / "model"), ["generator.engine=vllm", "eval.samples=1"]
    settings += ["experts.replay_routing=true", run.eval_set(questions(1))]
    run.command("eval", model, "--config", run.config, *settings).succeed()


@pytest.mark.gpu
@pytest.mark.vllm
async def test_vllm_on_a_gpu_gives_nearly_the_routes_of_plain_transformers(tmp_path):
    model = checkpoint("qwen3_moe", tmp_path)
    config = config_for(model, experts=REPLAY, generator={"engine": "vllm"})
    async with running_engine(config.model_copy(update={"dtype": "bfloat16"}), on_gpu=True) as engine:
        completions = await generate(engine, 40, records_routing=True)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = plain_routes(plain_experts_model(model), prompt, completion.ids)[1:]
        assert (
            np.sort(np.frombuffer(completion.routes, np.uint8).reshape(expected.shape)) == expected
        ).mean() > 0.9


@pytest.mark.slow
def test_a_run_of_several_turns_stores_its_routes_and_replays_them(run, deepseek, command):
    rollout = "rollout={workflow: retry, max_turn_tokens: 4, max_new_tokens: 200}"
    # With the penalty, even a group whose rewards are equal is scored.
    settings = "dtype=float32", "staleness.max=0", "algorithm.kl_penalty=0.01", "train.steps=2"
    run.finish(f"model={deepseek}", "experts.replay_routing=true", rollout, *settings)
    for row in run.metrics():
        assert row["logprob_gap_at_lag_0"] < 1e-4 and row["rerouted_token_share"] < 0.02
        assert 1 <= row["expert_load_max"] <= 2
    command("report", run.folder.path).succeed()
    page = (run.folder.path / "report.html").read_text()
    assert "busiest expert" in page and "routed otherwise" in page
    answers = [answer for group in read_batch(run.folder.rollouts(2)) for answer in group.answers]
    assert any(-1 in answer.versions for answer in answers)
    for answer in answers:
        sampled = answer.versions >= 0
        assert ((answer.arrays[ROUTING] > 0) == sampled & np.r_[False, sampled[:-1]]).all()
        assert len(answer.raw_routes) == 6 * answer.routed_tokens
