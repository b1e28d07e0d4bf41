"""The torch engine decodes models with gated delta nets as a batch, with a state for each row."""

import pytest
from structlog.testing import capture_logs

from areal_bus.engines import decoders, recurrent_cache
from areal_bus.engines.protocol import Sampling
from areal_bus.engines.sampling import Generation
from areal_bus.errors import UserError
from tests.engines.test_prefix_cache import cost, engine_for, finish, gap, play, retained_bytes, row_bytes
from tests.engines.test_torch_engine import record_forward_passes
from tests.support.families import kernels_in
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu
from tests.support.hybrids import FAST_KERNELS, HYBRIDS, fast_kernels_on_the_cpu, hybrid_model

TOKEN_BYTES = 2 * 32 * 4  # (keys and values) x head x fp32, in the one layer that has them
STATE_BYTES = 2 * (4 * 8 * 16 + 3 * 96) * 4  # two layers' matrices and tails
STATE_TOKENS = -(-STATE_BYTES // TOKEN_BYTES)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [hybrid_model(tmp_path_factory.mktemp("hybrid"), seed=seed) for seed in range(2)]


def batched_engine(model, **settings):
    engine = engine_for(model, **settings)
    assert isinstance(engine._decoder, decoders.RecurrentDecoder)
    return engine


def worst_gap(folders, calls):
    return max(gap(folders, call, False) for call in calls)


@pytest.mark.parametrize(("swap", "seed"), [("recompute", 0), ("recompute", 3), ("keep_cache", 1)])
def test_random_calls_and_swaps_give_plain_logprobs(models, monkeypatch, swap, seed):
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 12)
    engine, held = batched_engine(models[0], swap=swap), []
    engine._decoder.max_retained_bytes = limit = (4 + 20 * (seed == 0)) * STATE_BYTES
    calls, folders = play(engine, models, seed, lambda _: held.append(retained_bytes(engine._decoder)))
    if swap == "keep_cache":  # where only an answer that ran across a swap may differ
        calls = [call for call in calls if len(set(call.completion.versions)) == 1]
    assert len(folders) > 1 and 0 < max(held) <= limit and worst_gap(folders, calls) < 1e-3


@pytest.mark.families
@pytest.mark.parametrize("kind", list(HYBRIDS)[1:])
def test_every_family_with_this_layer_is_decoded_as_a_batch(tmp_path, kind):
    versions = [hybrid_model(tmp_path / str(seed), kind, seed) for seed in range(2)]
    calls, folders = play(batched_engine(versions[0]), versions, 0, lambda _: None)
    assert len(folders) > 1 and worst_gap(folders, calls) < 1e-3


def test_a_model_with_only_linear_layers_has_states_and_no_keys(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
    layers["use_cache"] = False  # transformers' own cache fails on it
    versions = [hybrid_model(tmp_path / str(seed), seed=seed, **layers) for seed in range(2)]
    engine = batched_engine(versions[0])
    engine.limit_cache(40 * STATE_BYTES, context=100)
    (first,) = finish(engine, range(3, 18))
    assert cost(engine, [*first, 5, 6]) == 3
    calls, folders = play(engine, versions, 0, lambda _: None, steps=30)
    assert worst_gap(folders, calls) < 1e-3


def test_a_long_prompt_is_prefilled_in_parts_and_once_for_its_group_also_after_a_swap(models, monkeypatch):
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 70)
    engine, prompt = batched_engine(models[0]), tuple(3 + token % 30 for token in range(200))
    sizes = record_forward_passes(engine)
    calls = [Generation(prompt, Sampling(6, seed=seed)) for seed in range(4)]
    for arrived in (calls[:3], calls[3:], []):  # the last answer comes late
        engine._step(arrived)
    assert sizes == [70, 70, 59, 3, 4, 4]
    sizes.clear()
    engine._load(models[1], 1)
    distinct = {tuple(call.ids[:end]) for call in calls for end in range(1, call.length)}
    engine._step([])
    assert sum(sizes) == len(distinct) + 4 and max(sizes) == 70
    assert worst_gap(dict(enumerate(models)), calls) < 1e-3


def test_an_answer_keeps_its_state_across_a_swap_and_gives_it_to_no_other(models):
    engine = batched_engine(models[0], swap="keep_cache")
    engine._step([spanning := Generation(tuple(range(3, 13)), Sampling(2))])
    engine._load(models[1], 1)
    sizes = record_forward_passes(engine)
    engine._step([])
    assert spanning.finished and sizes == [1]
    assert cost(engine, spanning.ids) == 12


def test_turns_go_on_from_the_last_when_memory_holds_only_one_state_for_each_episode(models):
    engine, episodes = batched_engine(models[0]), [[token] * 10 for token in (3, 4, 5)]
    engine._decoder.max_retained_bytes = 3 * (STATE_TOKENS + 40) * TOKEN_BYTES
    sizes = record_forward_passes(engine)
    for _ in range(5):
        episodes = [[*ids, 6, 7] for ids in finish(engine, *episodes)]
    assert sum(sizes) == sum(len(ids) - 3 for ids in episodes)


def test_a_state_is_freed_when_its_episode_ends_and_not_before(models):
    engine, ended = batched_engine(models[0]), []
    finish(engine, range(3, 13), episode_has_ended=lambda: bool(ended))
    for expected in (13 * TOKEN_BYTES + 2 * STATE_BYTES, 0):  # after the prompt, and after the turn
        finish(engine, [30, 31], episode_has_ended=lambda: True)
        assert retained_bytes(engine._decoder) == expected
        ended.append(True)
    assert engine._decoder.prefixes.tokens == 0


def test_states_count_in_a_gpus_budget(models):
    engine, budget = batched_engine(models[0]), 5 * (STATE_TOKENS + 12) * TOKEN_BYTES
    decoder, running = engine._decoder, set()
    with pytest.raises(UserError, match="a cache of 11 tokens, and one answer may need 12"):
        engine.limit_cache((STATE_TOKENS + 11) * TOKEN_BYTES, context=12)
    engine.limit_cache(budget, context=12)
    finish(engine, [20] * 4)
    assert retained_bytes(decoder)
    calls = arrived = [Generation((token,) * 8, Sampling(4)) for token in range(3, 11)]
    while not calls[-1].finished:
        engine._step(arrived)
        assert row_bytes(decoder) + retained_bytes(decoder) <= budget
        running.add(len(decoder.generations))
        arrived = []
    assert max(running) == 5 and worst_gap({0: models[0]}, calls) < 1e-3


def test_a_step_that_loses_its_state_is_named_and_answers_are_then_decoded_alone(models, monkeypatch):
    def on_a_copy(self, inputs, kernels):
        return kernels.step(inputs, self._matrices(inputs)[: len(inputs.beta_TH)].clone())

    monkeypatch.setattr(recurrent_cache.DecodeRecurrence, "scan", on_a_copy)
    with capture_logs() as logs:
        engine = engine_for(models[0])
    assert kernels_in(logs, "warning") == ["batched decoding"]
    assert isinstance(engine._decoder, decoders.SoloDecoder)
    (first,) = finish(engine, range(3, 18))
    assert cost(engine, [*first, 5, 6]) == 3


def test_the_fast_kernels_prefill_and_decode(tmp_path):
    versions = [hybrid_model(tmp_path / str(seed), seed=seed, initializer_range=0.05) for seed in range(2)]
    with gpu_kernels_on_the_cpu(), fast_kernels_on_the_cpu() as fla:
        engine = batched_engine(versions[0], dtype="bfloat16")
        assert engine._model.linear_attention.kernel_names == FAST_KERNELS
        fla.calls.clear()
        calls, folders = play(engine, versions, 0, lambda _: None, steps=30)
    assert len(fla.calls) == 3 and worst_gap(folders, calls) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float32", 1e-3)])
def test_a_gpu_prefills_and_decodes(tmp_path, dtype, tolerance):
    shape = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "initializer_range": 0.05}
    versions = [hybrid_model(tmp_path / str(seed), seed=seed, **shape) for seed in range(2)]
    engine = batched_engine(versions[0], on_gpu=True, dtype=dtype, gpu_memory=0.1)
    calls, folders = play(engine, versions, 0, lambda _: None)
    assert worst_gap(folders, calls) < tolerance
