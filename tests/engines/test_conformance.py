"""One conformance suite, for every engine."""

import asyncio
import math
import multiprocessing
import random
import shutil
import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import pytest
import pytest_asyncio
import torch

from areal_bus import Config
from areal_bus.engines.protocol import Completion, Engine, ModelInput, NotFinite, Sampling
from areal_bus.errors import RunFailed, UserError
from areal_bus.rollout.moving.calls import Call, TimedEngine
from areal_bus.rollout.moving.pieces import assemble
from tests.support.engines import ON_VLLM, sample_more, start_engine
from tests.support.models import (
    END,
    OTHER_END,
    TOKENS,
    edit_tensors,
    make_model,
    plain_logprobs,
    plain_model,
    worst_logprob_gap,
)
from tools.bench.turns import count_computed

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOLERANCE = 1e-3
CONTEXT = 1100
MARKS = {
    "torch": [pytest.mark.xdist_group("torch engine")],  # so that each engine starts once
    "vllm": ON_VLLM,
    "torch-cuda": [pytest.mark.gpu, pytest.mark.xdist_group("torch engine")],
}
# On a CPU, every two of engine, architecture and tied embeddings meet once.
CASES = [
    pytest.param(
        (engine, kind, tied), id=f"{engine}-{kind}-{'tied' if tied else 'untied'}", marks=MARKS[engine]
    )
    for engine, kind, tied in [
        ("torch", "llama", True),
        ("torch", "qwen2", False),
        ("vllm", "llama", False),
        ("vllm", "qwen2", True),
        *product(["torch-cuda"], ["llama", "qwen2"], [True, False]),
    ]
]


@dataclass
class Bench:
    engine: Engine
    models: list
    folders: dict

    async def swap(self):
        version = self.engine.version + 1
        self.folders[version] = self.models[version % len(self.models)]
        await self.engine.swap(self.folders[version], version)

    def gap(self, prompt, completion, temperature=1.0):
        return worst_logprob_gap(
            self.folders, prompt, completion.ids, completion.logprobs, completion.versions, temperature
        )

    async def assert_scores_as_the_plain_model(self, prompt, ids):
        with torch.no_grad():
            plain = plain_logprobs(plain_model(self.folders[self.engine.version]), prompt, ids).tolist()
        assert await self.engine.score(ModelInput(prompt), ids) == pytest.approx(plain, abs=TOLERANCE)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=CASES)
async def bench(request, tmp_path_factory):
    name, kind, tied = request.param
    models = [
        make_model(tmp_path_factory.mktemp(kind), kind, seed, tie_word_embeddings=tied) for seed in range(3)
    ]
    config = Config(
        model=str(models[0]),
        output="unused",
        dtype="float32",
        data={"train": "unused"},
        rollout={"max_prompt_tokens": CONTEXT - 1000, "max_new_tokens": 1000},
        generator={"engine": name.removesuffix("-cuda"), "gpu_memory": 0.3},
    )
    on_gpu = name != "torch" and torch.cuda.is_available()
    others = set(multiprocessing.active_children())
    engine = await start_engine(config, on_gpu)
    its_processes = set(multiprocessing.active_children()) - others
    running = asyncio.create_task(engine.run())
    yield Bench(engine, models, {0: models[0]})
    assert not running.done(), running.exception()
    if name == "vllm":  # nothing else would notice that its process has died while it is idle
        for process in its_processes:
            process.kill()
        with pytest.raises(RunFailed, match="engine died"):
            await asyncio.wait_for(running, 60)
    running.cancel()
    await asyncio.wait([running])


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(2, len(TOKENS)), k=length)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.slow
async def test_the_torch_engine_in_bf16_gives_each_versions_logprobs_without_cudnn(tmp_path, on_gpu):
    models = [make_model(tmp_path / str(seed), "qwen2", seed) for seed in range(2)]
    settings = {"data": {"train": "unused"}, "generator": {"engine": "torch", "gpu_memory": 0.3}}
    torch.backends.cuda.enable_cudnn_sdp(True)
    config = Config(model=str(models[0]), output="unused", dtype="bfloat16", **settings)
    bench = Bench(engine := await start_engine(config, on_gpu), models, {0: models[0]})
    assert not torch.backends.cuda.cudnn_sdp_enabled()  # which would plan each token's shape anew
    assert bool(engine._model.flash_kernel) == (on_gpu and torch.cuda.get_device_capability() >= (8, 0))
    running = asyncio.create_task(engine.run())
    prompts = [prompt_of(300), prompt_of(300), prompt_of(7, seed=1)]
    answers = [
        asyncio.create_task(engine.generate(ModelInput(prompt), Sampling(60, seed=1))) for prompt in prompts
    ]
    await sample_more(bench.engine, 15)
    await bench.swap()
    for prompt, answer in zip(prompts, await asyncio.gather(*answers), strict=True):
        assert set(answer.versions) == {0, 1} and bench.gap(prompt, answer) < 0.15
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.slow
async def test_each_token_comes_from_the_version_it_names_across_two_swaps(bench):
    # Longer than two of vLLM's cache blocks, so that a stale prefix cache would show.
    prompts = [prompt_of(300), prompt_of(300), prompt_of(7, seed=1), prompt_of(1, seed=2)]
    first = bench.engine.version
    answers = [
        asyncio.create_task(bench.engine.generate(ModelInput(prompt), Sampling(400, 0.8, seed=seed)))
        for seed, prompt in enumerate(prompts)
    ]
    for _ in range(2):
        await sample_more(bench.engine, 40)
        await bench.swap()
    for prompt, completion in zip(prompts, await asyncio.gather(*answers), strict=True):
        assert len(completion.ids) == 400
        assert completion.versions == sorted(completion.versions)
        assert set(completion.versions) == {first, first + 1, first + 2}
        assert bench.gap(prompt, completion, 0.8) < TOLERANCE
        mislabelled = replace(completion, versions=[first] * 400)
        assert bench.gap(prompt, mislabelled, 0.8) > 100 * TOLERANCE


@pytest.mark.slow
async def test_more_prompts_than_one_pass_can_prefill_survive_a_swap(bench):
    prompts = [prompt_of(450, seed) for seed in range(24)]
    answers = asyncio.gather(*(bench.engine.generate(ModelInput(prompt), Sampling(20)) for prompt in prompts))
    await sample_more(bench.engine, 48)
    await bench.swap()
    assert max(map(bench.gap, prompts[::6], (await answers)[::6])) < TOLERANCE


async def test_a_prompt_sent_again_after_a_swap_gets_the_new_weights_logprobs(bench):
    prompt = prompt_of(300, seed=3)
    await bench.engine.generate(ModelInput(prompt), Sampling(4))
    await bench.swap()
    completion = await bench.engine.generate(ModelInput(prompt), Sampling(8))
    assert completion.versions == [bench.engine.version] * 8
    assert bench.gap(prompt, completion) < TOLERANCE


@pytest.mark.slow
async def test_a_turn_prefills_only_what_the_turns_before_it_have_not_computed(bench):
    await bench.swap()
    engine, ids, counts, known = bench.engine, prompt_of(200, seed=8), Counter(), 0
    block = engine._llm.vllm_config.cache_config.block_size if hasattr(engine, "_llm") else 1
    with count_computed(engine, counts):
        for turn in range(4):
            counts.clear()
            reply = await engine.generate(ModelInput(ids), Sampling(70, seed=turn))
            assert counts["computed"] == len(ids) + 69 - known // block * block
            assert block <= 128 and bench.gap(ids, reply) < TOLERANCE
            known = len(ids) + 69
            ids = [*ids, *reply.ids, *prompt_of(30, turn)]


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
async def test_logprobs_follow_the_temperature_and_not_the_models_generation_config(bench, temperature):
    prompt = prompt_of(9)
    completion = await bench.engine.generate(ModelInput(prompt), Sampling(24, temperature))
    assert bench.gap(prompt, completion, temperature) < TOLERANCE


async def test_tokens_are_drawn_from_the_distribution_that_the_logprobs_describe(bench):
    prompt, draws = prompt_of(5), 400
    answers = await asyncio.gather(
        *(bench.engine.generate(ModelInput(prompt), Sampling(1, 0.6, seed=seed)) for seed in range(draws))
    )
    counts = Counter(answer.ids[0] for answer in answers)
    logits = plain_model(bench.folders[bench.engine.version])(torch.tensor([prompt])).logits[0, -1]
    for token, chance in enumerate((logits / 0.6).softmax(-1).tolist()):
        assert abs(counts[token] - draws * chance) < 5 * math.sqrt(draws * chance) + 1


async def test_either_stop_id_ends_an_answer_and_is_part_of_it(bench):
    stops = frozenset({END, OTHER_END})
    answers = await asyncio.gather(
        *(
            bench.engine.generate(ModelInput(prompt_of(4)), Sampling(1000, 1.3, stops, seed))
            for seed in range(24)
        )
    )
    assert {answer.ids[-1] for answer in answers} == stops
    assert not any(stops & set(answer.ids[:-1]) for answer in answers)


@pytest.mark.parametrize("last", [1, 7, 29, 30])
async def test_should_stop_makes_the_first_token_for_which_it_is_true_the_last(bench, last):
    prompt, asked = prompt_of(6), []

    def should_stop(ids):
        asked.append(list(ids))
        time.sleep(0.05 * (len(ids) == 2))  # vLLM runs ahead, and then hands over several tokens at once
        return len(ids) == last

    whole = await bench.engine.generate(ModelInput(prompt), Sampling(30, seed=2))
    stopped = await bench.engine.generate(ModelInput(prompt), Sampling(30, seed=2, should_stop=should_stop))
    assert stopped.ids == whole.ids[:last] and stopped.versions == whole.versions[:last]
    assert stopped.logprobs == pytest.approx(whole.logprobs[:last], abs=TOLERANCE)
    assert asked == [whole.ids[: count + 1] for count in range(last)]


async def test_an_answer_that_is_stopped_after_a_swap_has_both_versions_and_leaves_the_engine(bench):
    engine, prompt, first, lengths = bench.engine, prompt_of(6), bench.engine.version, []

    def should_stop(ids):
        if engine.version > first:
            lengths.append(len(ids))
        return len(lengths) == 40

    sampling = Sampling(1000, should_stop=should_stop)
    answer = asyncio.create_task(engine.generate(ModelInput(prompt), sampling))
    await sample_more(engine, 3)
    await bench.swap()
    completion = await answer
    assert len(completion.ids) == lengths[-1] < 1000 and set(completion.versions) == {first, first + 1}
    assert bench.gap(prompt, completion) < TOLERANCE and not engine.busy


async def test_a_cancelled_call_keeps_its_tokens_with_their_versions_and_can_be_continued(bench):
    engine, prompt, first = TimedEngine(bench.engine), ModelInput(prompt_of(6)), bench.engine.version
    call = Call("g0", "key", Completion())
    running = asyncio.create_task(call.run(engine, prompt, Sampling(1000)))
    await sample_more(bench.engine, 3)
    await bench.swap()
    while call.tokens().versions[-1] == first:
        await sample_more(bench.engine, 1)
    assert running.cancel()
    (begun,) = assemble(call.new_piece()).values()
    assert set(begun.versions) == {first, first + 1}
    await bench.swap()
    whole = await Call("g0", "key", begun).run(engine, prompt, Sampling(len(begun.ids) + 5))
    assert whole.ids[:-5] == begun.ids and whole.versions == begun.versions + [first + 2] * 5
    assert bench.gap(prompt.ids, whole) < TOLERANCE


async def test_a_should_stop_that_raises_fails_only_its_own_call(bench):
    samplings = Sampling(1000, should_stop=lambda ids: 1 / (3 - len(ids)) < 0), Sampling(9)
    calls = (bench.engine.generate(ModelInput(prompt_of(6)), sampling) for sampling in samplings)
    error, other = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(error, ZeroDivisionError) and len(other.ids) == 9 and not bench.engine.busy


async def test_the_seed_alone_decides_an_answer(bench):
    prompt = prompt_of(6)
    group = await asyncio.gather(
        *(bench.engine.generate(ModelInput(prompt), Sampling(12, seed=seed)) for seed in range(6))
    )
    assert len({tuple(answer.ids) for answer in group}) == 6
    assert (await bench.engine.generate(ModelInput(prompt), Sampling(12, seed=4))).ids == group[4].ids


async def test_answers_join_and_leave_while_a_long_one_runs(bench):
    long = asyncio.create_task(bench.engine.generate(ModelInput(prompt_of(5)), Sampling(1000)))
    await sample_more(bench.engine, 3)
    prompts = [prompt_of(3 + 11 * seed, seed) for seed in range(4)]
    short = await asyncio.gather(
        *(bench.engine.generate(ModelInput(prompt), Sampling(len(prompt) // 2)) for prompt in prompts)
    )
    assert long.cancel()
    assert max(map(bench.gap, prompts, short)) < TOLERANCE
    after = await bench.engine.generate(ModelInput(prompts[0]), Sampling(5))
    assert bench.gap(prompts[0], after) < TOLERANCE


async def test_greedy_and_a_narrow_nucleus_take_the_likeliest_token(bench):
    prompt = prompt_of(6)
    greedy, narrow = await asyncio.gather(
        bench.engine.generate(ModelInput(prompt), Sampling(8, 0.0)),
        bench.engine.generate(ModelInput(prompt), Sampling(8, top_p=0.001)),
    )
    logits = plain_model(bench.folders[bench.engine.version])(torch.tensor([prompt + greedy.ids])).logits[0]
    assert greedy.ids == narrow.ids == logits[len(prompt) - 1 : -1].argmax(-1).tolist()


async def test_top_p_gives_the_logprobs_and_the_sizes_of_the_plain_nucleus_even_beside_a_score(bench):
    prompt, sampling = prompt_of(6), Sampling(60, 0.7, top_p=0.8, counts_nucleus=True)
    running = asyncio.create_task(bench.engine.generate(ModelInput(prompt), sampling))
    await sample_more(bench.engine, 1)
    await bench.assert_scores_as_the_plain_model(prompt, prompt_of(5))
    answer = await running
    logits = plain_model(bench.folders[bench.engine.version])(torch.tensor([prompt + answer.ids])).logits[0]
    probabilities = (logits[len(prompt) - 1 : -1] / 0.7).softmax(-1)
    sums, sizes = probabilities.sort(descending=True).values.cumsum(-1), torch.tensor(answer.nucleus_sizes)
    kept = sums[range(60), sizes - 1]
    assert (kept > 0.8 - TOLERANCE).all() and ((sums < 0.8 + TOLERANCE).sum(-1) >= sizes - 1).all()
    plain = (probabilities[range(60), answer.ids] / kept).log().tolist()
    assert answer.logprobs == pytest.approx(plain, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("prompt_tokens", "scored_tokens"), [(9, 1), (9, 300), (1, 1), (1, 12), (100, CONTEXT - 100)]
)
async def test_a_score_is_the_plain_models_logprob_of_each_token(bench, prompt_tokens, scored_tokens):
    ids = [*prompt_of(scored_tokens - 1, seed=5), END]
    await bench.assert_scores_as_the_plain_model(prompt_of(prompt_tokens), ids)


async def test_a_stop_id_in_the_middle_does_not_end_a_score(bench):
    await bench.assert_scores_as_the_plain_model(prompt_of(4), [END, 7, OTHER_END, 8, 8])


async def test_a_score_is_whole_for_a_cached_prompt_and_follows_a_swap(bench):
    prompt, ids = prompt_of(300, seed=6), prompt_of(200, seed=7)
    await bench.engine.generate(ModelInput(prompt + ids), Sampling(1))
    await bench.assert_scores_as_the_plain_model(prompt, ids)
    await bench.swap()
    await bench.assert_scores_as_the_plain_model(prompt, ids)


async def test_scores_and_running_answers_do_not_disturb_each_other(bench):
    prompt = prompt_of(5)
    answer = asyncio.create_task(bench.engine.generate(ModelInput(prompt), Sampling(100, 0.6)))
    others = [
        asyncio.create_task(bench.engine.generate(ModelInput(prompt), sampling))
        for sampling in (Sampling(1000, 0.0), Sampling(1000, top_p=0.3))
    ]
    await sample_more(bench.engine, 3)
    await asyncio.gather(
        *(bench.assert_scores_as_the_plain_model(prompt, prompt_of(size, size)) for size in (1, 2, 20))
    )
    for other in others:
        assert other.cancel(), "it ended before the scores did"
    assert bench.gap(prompt, await answer, 0.6) < TOLERANCE


async def test_a_prompt_with_media_is_refused_and_the_engine_goes_on(bench):
    prompt = ModelInput(prompt_of(5), media=("0" * 32,))
    with pytest.raises(UserError, match="reads only text"):
        await bench.engine.generate(prompt, Sampling(4))
    with pytest.raises(UserError, match="reads only text"):
        await bench.engine.score(prompt, [5, 6])
    assert len((await bench.engine.generate(replace(prompt, media=()), Sampling(4))).ids) == 4


@pytest.mark.parametrize("value", [math.nan, math.inf])
async def test_logprobs_that_are_not_finite_name_their_version_and_the_engine_goes_on(bench, tmp_path, value):
    engine, prompt = bench.engine, prompt_of(5)
    broken = shutil.copytree(bench.models[0], tmp_path / "broken")
    edit_tensors(broken, {"model.norm.weight": torch.full_like(plain_model(broken).model.norm.weight, value)})
    running = asyncio.create_task(engine.generate(ModelInput(prompt), Sampling(1000)))
    await sample_more(engine, 2)
    await engine.swap(broken, version := engine.version + 1)
    samplings = Sampling(1000), Sampling(1000, 0.0), Sampling(1000, 0.7, top_p=0.5), Sampling(1)
    calls = [running, *(engine.generate(ModelInput(prompt), sampling) for sampling in samplings)]
    errors = await asyncio.gather(*calls, engine.score(ModelInput(prompt), [5, 6]), return_exceptions=True)
    assert [(type(error), error.version) for error in errors] == [(NotFinite, version)] * 6
    assert not engine.busy
    await bench.swap()
    assert bench.gap(prompt, await engine.generate(ModelInput(prompt), Sampling(8))) < TOLERANCE
