"""The torch engine computes a token once for all the calls that share it, and no logprob shows that."""

import asyncio
import random
from collections import Counter

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus import Config
from areal_bus.engines import decoders, own_cache, torch_engine
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.engines.sampling import Generation
from areal_bus.models.causal import CausalModel, load_pretrained
from tests.engines.test_torch_engine import OLD_STYLE, record_forward_passes
from tests.support.engines import running_engine
from tests.support.families import kernels_in
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu
from tests.support.models import make_model, plain_model, worst_logprob_gap

TOKEN_BYTES = 2 * 2 * 32 * 4  # layers x (keys and values) x head x fp32
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "original_max_position_embeddings": 16,
}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
LLAMA_4 = {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
MODELS = {
    "fused": ("llama", {}),
    "fused, with a window": ("mistral", {"sliding_window": 8}),
    "window": ("gemma3_text", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    "learned positions": ("gpt2", OLD_STYLE),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
    "soft cap": ("gemma2", {"attn_logit_softcapping": 1.0, "sliding_window": 12}),
    "solo": ("bloom", OLD_STYLE),
    "solo, with a window": ("llama4_text", {"attention_chunk_size": 12, "moe_layers": [], **LLAMA_4}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "linear attention": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], **LINEAR}),
    "mamba": ("mamba", OLD_STYLE),
}
BATCHED = list(MODELS)[:6]


def config_for(model, dtype="float32", **generator):
    settings = {"data": {"train": "unused"}, "rollout": {"group_size": 2}, "generator": generator}
    return Config(model=str(model), output="unused", dtype=dtype, **settings)


def engine_for(model, on_gpu=False, **settings):
    """It is stepped by hand, so that a seed decides the order of events."""
    return torch_engine.TorchEngine(config_for(model, **settings), model, on_gpu, 100, None)


def two_versions(folder, name):
    kind, shape = MODELS[name]
    return [make_model(folder / str(seed), kind, seed, **shape) for seed in range(2)]


def finish(engine, *prompts, tokens=4, **sampling):
    """Each prompt, followed by its answer."""
    calls = arrived = [Generation(tuple(prompt), Sampling(tokens, **sampling)) for prompt in prompts]
    while not all(call.finished for call in calls):
        engine._step(arrived)
        arrived = []
    return [call.ids for call in calls]


def cost(engine, prompt):
    """The tokens that go through the model until the first is sampled."""
    sizes = record_forward_passes(engine)
    finish(engine, prompt, tokens=1)
    return sum(sizes)


def retained_bytes(decoder):
    if isinstance(decoder, decoders.SoloDecoder):
        return sum(cache.size_bytes for cache in decoder.retained.entries)
    tensors = [node.entries_TW for node in decoder.prefixes._by_age]
    if isinstance(decoder, decoders.RecurrentDecoder):
        tensors += [tensor for state in decoder.prefixes._states.values() for tensor in state.tensors]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def row_bytes(decoder):
    if isinstance(decoder, decoders.SoloDecoder):
        return sum(cache.size_bytes for cache in decoder._caches.values())
    states = decoder.cache._states if isinstance(decoder, decoders.RecurrentDecoder) else []
    return sum(stored.nbytes for layer in (*decoder.cache._layers, states) for stored in layer)


@torch.no_grad()
def gap(folders, call, token_by_token):
    """With longrope, a token's logprob is that of a sequence which ends with it."""
    found = call.completion
    if not token_by_token:
        return worst_logprob_gap(folders, call.prompt, found.ids, found.logprobs, found.versions)
    gaps = []
    tokens = zip(found.ids, found.logprobs, found.versions, strict=True)
    for index, (token, logprob, version) in enumerate(tokens):
        logits = plain_model(folders[version])(torch.tensor([[*call.prompt, *found.ids[:index]]])).logits
        gaps.append(abs(logits[0, -1].log_softmax(-1)[token].item() - logprob))
    return max(gaps)


def play(engine, models, seed, after_step, steps=70):
    """Random turns, branches, cancellations, ends of episodes and swaps. Returns calls and weights."""
    rng, calls, ended, folders = random.Random(seed), [], set(), {engine.version: models[engine.version % 2]}
    for _ in range(steps):
        arrived = []
        for _ in range(rng.choice([0, 0, 0, 1, 1, 3])):
            earlier = rng.choice([*calls[-6:], *arrived]).ids if calls and rng.random() < 0.9 else []
            kept = len(earlier) if len(earlier) < 40 and rng.random() < 0.6 else rng.randint(0, len(earlier))
            new = rng.choices(range(3, 6), k=rng.choice([0, 1, 2, 7]))
            episode = rng.randrange(8)
            sampling = Sampling(
                rng.randint(1, 6), seed=rng.randrange(3), episode_has_ended=lambda n=episode: n in ended
            )
            arrived.append(Generation(tuple(earlier[:kept] + new or [3]), sampling))
        calls += arrived
        if calls and rng.random() < 0.15:
            rng.choice(calls[-4:]).abandoned = True
        if rng.random() < 0.05:
            folders[engine.version + 1] = models[(engine.version + 1) % 2]
            engine._load(folders[engine.version + 1], engine.version + 1)
        if seed % 2 and rng.random() < 0.2:
            ended.symmetric_difference_update({rng.randrange(8)})
        before = {call: call.ids for call in calls}
        engine._step(arrived)
        after_step([ids for call, ids in before.items() if call.length > len(ids)])
    while engine._waiting or engine._decoder.generations:
        engine._step([])
    return [call for call in calls if call.completion.ids], folders


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHED)
def test_random_calls_compute_each_prefix_once_in_each_version(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 12)
    models, known, totals = two_versions(tmp_path, name), set(), Counter()
    engine = engine_for(models[0])
    sizes, longrope = record_forward_passes(engine), engine._model.longrope

    def check_the_work(read):
        def prefixes(ids, most):
            return {(engine.version, longrope.is_long(len(ids)), *ids[: end + 1]) for end in range(most)}

        new = set().union(*(prefixes(ids, len(ids) - 1) for ids in read)) - known
        assert sum(sizes) == len(new) + len(read)
        known.update(*(prefixes(ids, len(ids)) for ids in read))
        totals.update(prefilled=len(new))
        sizes.clear()

    calls, folders = play(engine, models, 2 * BATCHED.index(name), check_the_work)
    assert len(folders) > 1 and totals["prefilled"] > 100
    assert max(gap(folders, call, name == "longrope") for call in calls) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("swap", ["recompute", "keep_cache"])
@pytest.mark.parametrize("name", [*MODELS, "solo longrope"])
def test_random_calls_in_little_memory_give_plain_logprobs(tmp_path, monkeypatch, name, swap):
    if name == "solo longrope":
        monkeypatch.setattr(
            torch_engine,
            "choose_decoder",
            lambda model, *_: model.stop_packing() or decoders.SoloDecoder(model),
        )
    models = two_versions(tmp_path, "longrope" if name == "solo longrope" else name)
    engine, held = engine_for(models[0], swap=swap, max_concurrent=4), []
    decoder = engine._decoder
    assert isinstance(decoder, decoders.BatchDecoder) == (name in (*BATCHED, "linear attention"))
    decoder.max_retained_bytes = limit = 60 * TOKEN_BYTES
    seed = 2 * len(name) + (swap == "recompute")
    calls, folders = play(engine, models, seed, lambda _: held.append(retained_bytes(decoder)), steps=50)
    assert max(held) <= limit and (max(held) > 0) == (name != "mamba")
    if swap == "keep_cache":  # where only an answer that ran across a swap may differ
        calls = [call for call in calls if len(set(call.completion.versions)) == 1]
    assert len(folders) > 1 and max(gap(folders, call, "longrope" in name) for call in calls) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "next_turn", "branch"),
    [
        ("solo", 3, 2),
        ("solo, with a window", 3, 7),
        ("convolution", 3, 7),
        ("linear attention", 3, 7),
        ("mamba", 21, 7),
    ],
)
def test_a_model_with_its_own_cache_reuses_what_it_can_go_on_from(tmp_path, name, next_turn, branch):
    engine = engine_for(make_model(tmp_path, MODELS[name][0], **MODELS[name][1]))
    (first,) = finish(engine, range(3, 18))
    assert [cost(engine, [*first, 5, 6]), cost(engine, [*first[:5], 30, 31])] == [next_turn, branch]


def test_a_model_that_ignores_part_of_its_cache_is_named_and_prefills_everything(tmp_path, monkeypatch):
    model = CausalModel(load_pretrained(make_model(tmp_path, "bloom", **OLD_STYLE), torch.bfloat16))
    read = own_cache.OwnCache.read

    def forgiving(self, model, ids):  # it stays within any tolerance
        for tensor in own_cache._tensors(self.arguments):
            tensor.nan_to_num_()
        return read(self, model, ids)

    assert decoders.SoloDecoder(model)._reuses
    monkeypatch.setattr(own_cache.OwnCache, "read", forgiving)
    with capture_logs() as logs:
        assert not decoders.SoloDecoder(model)._reuses
    assert kernels_in(logs, "warning") == ["prefix caching"]


@pytest.mark.parametrize("name", ["fused", "solo"])
def test_an_answer_that_kept_its_cache_across_a_swap_gives_it_to_no_other(tmp_path, name):
    models = two_versions(tmp_path, name)
    engine, spanning = engine_for(models[0], swap="keep_cache"), Generation(tuple(range(3, 13)), Sampling(4))
    engine._step([spanning])
    engine._load(models[1], 1)
    sizes = record_forward_passes(engine)
    finish(engine, [*spanning.prompt[:5], 30], tokens=3)
    assert spanning.finished and sum(sizes) == 3 + 6 + 2
    assert cost(engine, spanning.ids) == 14 - 5


@pytest.mark.parametrize("name", ["fused", "solo"])
def test_a_cache_is_freed_when_its_episode_ends_and_not_before(tmp_path, name):
    engine, ended = engine_for(make_model(tmp_path, MODELS[name][0], **MODELS[name][1])), set()
    for episode in "ab":  # which sample the same tokens
        (ids,) = finish(engine, range(3, 13), episode_has_ended=lambda episode=episode: episode in ended)
    for episode, is_retained in (("b", True), ("a", False)):
        ended.add(episode)
        finish(engine, [30, 31], episode_has_ended=lambda: True)
        assert bool(retained_bytes(engine._decoder)) == is_retained
    assert cost(engine, ids) == len(ids)


def test_the_oldest_turn_is_evicted_first_and_a_use_makes_it_new(tiny_model):
    engine = engine_for(tiny_model)
    engine._decoder.max_retained_bytes = 30 * TOKEN_BYTES
    finish(engine, [3] * 10, tokens=1)
    assert [cost(engine, [token] * 10) for token in (4, 5, 3, 6, 3, 5, 4)] == [10, 10, 1, 10, 1, 1, 10]


@pytest.mark.parametrize("name", ["fused", "solo"])
def test_retained_turns_give_way_to_running_answers_within_a_gpus_budget(tmp_path, name):
    engine = engine_for(make_model(tmp_path, MODELS[name][0], **MODELS[name][1]))
    decoder, budget = engine._decoder, 300 * TOKEN_BYTES * (2 if name == "solo" else 1)
    engine.limit_cache(budget, context=50)
    turns = [finish(engine, [token] * 20)[0] for token in range(3, 9)]
    assert cost(engine, turns[0]) == 1
    held = retained_bytes(decoder)
    calls = arrived = [Generation((token,) * 40, Sampling(10)) for token in range(10, 16)]
    while not calls[0].finished:
        engine._step(arrived)
        if arrived:
            assert len(decoder.generations) == 6 and retained_bytes(decoder) < held
        assert row_bytes(decoder) + retained_bytes(decoder) <= budget
        arrived = []


async def episodes_on(engine, count, turns):
    """Returns each episode's ids, and the tokens that went through the model."""
    sizes = record_forward_passes(engine)

    async def episode(number):
        ids = [*range(3, 13), 3 + number // 16, 3 + number % 16]
        for turn in range(turns):
            ids += [5, 6, 7] * bool(turn)
            ids += (await engine.generate(ModelInput(ids), Sampling(2 + number % 3, seed=number + turn))).ids
        return ids

    return await asyncio.gather(*map(episode, range(count))), sum(sizes)


@pytest.mark.slow
async def test_256_episodes_of_8_turns_feed_each_token_once_although_few_decode_at_once(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    async with running_engine(config_for(tiny_model)) as engine:
        episodes, fed = await episodes_on(engine, 256, 8)
    assert engine._max_running == 64
    assert fed == len({tuple(ids[:end]) for ids in episodes for end in range(1, len(ids))})


@pytest.mark.slow
async def test_a_smaller_cache_costs_tokens_by_degrees_and_changes_no_answer(tiny_model):
    found = []
    for tokens in (10_000, 800, 0):  # the episodes end with about 1,500
        async with running_engine(
            config_for(tiny_model, max_concurrent=4, prefix_cache_gb=tokens * TOKEN_BYTES / 1e9)
        ) as engine:
            found.append(await episodes_on(engine, 32, 8))
    (episodes, all_kept), (same, half_kept), (also_same, none_kept) = found
    assert episodes == same == also_same
    assert all_kept < half_kept < (all_kept + none_kept) / 2


def test_int8_reuses_a_turn_and_stays_near_what_it_gives_without(tiny_model):
    engine, logprobs = engine_for(tiny_model, int8=True), []
    (first,) = finish(engine, range(3, 30))
    for expected in (3, len(first) + 2):
        sizes, call = record_forward_passes(engine), Generation((*first, 5, 6), Sampling(1, 0.0))
        engine._step([call])
        assert sum(sizes) == expected
        logprobs += call.completion.logprobs
        engine._decoder.forget()
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.05)


@pytest.mark.slow
def test_the_flash_kernel_prefills_after_cached_tokens(tmp_path):
    models = two_versions(tmp_path, "fused, with a window")
    with gpu_kernels_on_the_cpu() as kernel:
        engine = engine_for(models[0], dtype="bfloat16")
        kernel.calls.clear()
        calls, folders = play(engine, models, 0, lambda _: None, steps=30)
    assert kernel.calls["forward"] > 10 and max(gap(folders, call, False) for call in calls) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float32", 1e-3)])
@pytest.mark.parametrize("name", ["fused", "fused, with a window", "solo"])
def test_a_gpu_prefills_after_cached_tokens(tmp_path, name, dtype, tolerance):
    models = two_versions(tmp_path, name)
    engine, held = engine_for(models[0], on_gpu=True, dtype=dtype, gpu_memory=0.1), []
    assert bool(engine._model.flash_kernel) == (dtype == "bfloat16" and name in BATCHED)
    calls, folders = play(engine, models, 0, lambda _: held.append(retained_bytes(engine._decoder)))
    assert any(held) and max(gap(folders, call, False) for call in calls) < tolerance
