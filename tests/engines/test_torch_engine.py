"""What is particular to the torch engine, and the range of architectures that it and the trainer take."""

import asyncio
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from areal_bus import Config, UserError
from areal_bus.engines import decoders, torch_engine
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.learning.learner import Learner
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.weights import tensors
from tests.support.engines import running_engine, sample_more
from tests.support.models import TOKENS, make_model, plain_logprobs, plain_model, worst_logprob_gap

OLD_STYLE = {"num_key_value_heads": None, "head_dim": None}
ARCHITECTURES = {
    # name: (its own settings, whether answers are batched)
    "qwen3": ({}, True),
    "mistral": ({"sliding_window": 8}, True),
    "gemma3_text": ({"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, True),
    "granite": ({"logits_scaling": 4.0}, True),
    "mixtral": ({"num_local_experts": 4}, True),
    "gpt2": (OLD_STYLE, True),
    "gemma2": ({"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}, True),
    "gpt_oss": ({"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2}, True),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
    "bloom": (OLD_STYLE, False),
    "mamba": (OLD_STYLE, False),
}


def config_for(model):
    return Config(model=str(model), output="unused", data={"train": "unused"}, train={"lr": 0.01})


def engine_for(model):
    return running_engine(config_for(model))


def record_forward_passes(engine):
    sizes = []
    embeddings = engine._model.pretrained.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.slow
async def test_an_architecture_generates_trains_swaps_and_scores(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 50_000)
    settings, batched = ARCHITECTURES[kind]
    folders = {0: make_model(tmp_path / "0", kind, **settings), 1: tmp_path / "1"}
    learner = Learner(config_for(folders[0]), folders[0], on_gpu=False)
    assert learner.policy.model.packs == batched
    prompt = list(range(3, 15))
    async with engine_for(folders[0]) as engine:
        group = await asyncio.gather(
            *(engine.generate(ModelInput(prompt), Sampling(5 + 4 * seed, seed=seed)) for seed in range(3))
        )
        answers = [
            Answer.of(answer.ids, answer.logprobs, answer.versions, float(len(answer.ids)))
            for answer in group
        ]
        metrics = learner.step([Group(raw_prompt_ids=pack_ids(prompt), answers=answers)])
        assert metrics["logprob_gap"] < 1e-4 and metrics["grad_norm"] > 0
        learner.publish(folders[1], 1)
        assert (folders[1] / "model.safetensors.index.json").exists()
        spanning, before = (
            asyncio.create_task(engine.generate(ModelInput(prompt), Sampling(40))),
            engine.sampled_tokens,
        )
        while engine.sampled_tokens < before + 3:
            await asyncio.sleep(0)
        await engine.swap(folders[1], 1)
        group.append(await spanning)
        for context, ids in ((prompt, group[-1].ids), ([5], [6])):
            plain = plain_logprobs(plain_model(folders[1]), context, ids).tolist()
            assert await engine.score(ModelInput(context), ids) == pytest.approx(plain, abs=1e-3)
    assert set(group[-1].versions) == {0, 1}
    for answer in group:
        assert worst_logprob_gap(folders, prompt, answer.ids, answer.logprobs, answer.versions) < 1e-3


async def test_a_groups_prompt_is_prefilled_once_and_each_token_is_fed_once(tiny_model):
    async with engine_for(tiny_model) as engine:
        sizes = record_forward_passes(engine)
        await asyncio.gather(
            *(engine.generate(ModelInput([5] * 30), Sampling(length)) for length in (2, 4, 4))
        )
    assert sizes == [29, 3, 3, 2, 2]


async def test_a_cpu_decodes_the_oldest_answers_first_and_the_wait_changes_no_token(tiny_model, monkeypatch):
    async def decode():
        async with engine_for(tiny_model) as engine:
            sizes, count = record_forward_passes(engine), 3 * engine._threads
            answers = [
                asyncio.create_task(engine.generate(ModelInput([5]), Sampling(4, seed=n)))
                for n in range(count)
            ]
            first, _ = await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
            assert answers[0] in first
            return [answer.ids for answer in await asyncio.gather(*answers)], [
                3 * size / count for size in sizes
            ]

    together, per_thread = await decode()
    assert per_thread == [3] * 4
    monkeypatch.setattr(torch_engine, "CPU_ANSWERS_PER_THREAD", 2)
    assert await decode() == (together, [2] * 4 + [1] * 4)


async def test_a_group_that_waits_for_room_still_has_its_prompt_prefilled_once(tiny_model, monkeypatch):
    monkeypatch.setattr(torch_engine, "CPU_ANSWERS_PER_THREAD", 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    async with engine_for(tiny_model) as engine:
        sizes = record_forward_passes(engine)
        running = [engine.generate(ModelInput([5]), Sampling(length)) for length in (1, 2, 3, 4, 4, 4)]
        waiting = [engine.generate(ModelInput([6] * 30), Sampling(2)) for _ in range(3)]
        await asyncio.gather(*running, *waiting)
    assert sizes == [6, 5, 4, 29, 6, 3]


async def test_waiting_answers_take_the_new_version_or_leave_when_cancelled(tiny_model, monkeypatch):
    monkeypatch.setattr(torch_engine, "CPU_ANSWERS_PER_THREAD", 1)
    async with engine_for(tiny_model) as engine:
        running = [
            asyncio.create_task(engine.generate(ModelInput([5]), Sampling(40)))
            for _ in range(engine._threads)
        ]
        cancelled, kept = (
            asyncio.create_task(engine.generate(ModelInput([6]), Sampling(3))) for _ in range(2)
        )
        while not engine.sampled_tokens:
            await asyncio.sleep(0)
        cancelled.cancel()
        await engine.swap(tiny_model, 1)
        answers = await asyncio.gather(*running, kept)
    assert set(answers[0].versions) == {0, 1} and set(answers[-1].versions) == {1}
    assert engine.sampled_tokens == sum(len(answer.ids) for answer in answers)


async def test_a_small_cache_makes_answers_queue_and_stays_within_its_budget(tiny_model):
    async with engine_for(tiny_model) as engine:
        budget = 2 * 2 * 32 * 4 * 100  # layers x (keys and values) x head x fp32, for 100 tokens
        with pytest.raises(UserError, match="cache of 100 tokens"):
            engine.limit_cache(budget, context=101)
        engine.limit_cache(budget, context=100)
        sizes = record_forward_passes(engine)
        group = await asyncio.gather(
            *(engine.generate(ModelInput([5]), Sampling(24 + seed, seed=seed)) for seed in range(7))
        )
        assert sum(stored.nbytes for layer in engine._decoder.cache._layers for stored in layer) <= budget
    assert max(sizes) == 3
    assert (
        max(
            worst_logprob_gap({0: tiny_model}, [5], answer.ids, answer.logprobs, answer.versions)
            for answer in group
        )
        < 1e-3
    )


async def test_caches_are_recomputed_in_bounded_packs(tiny_model, monkeypatch):
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 20)
    prompts = [[5] * 9] * 4 + [[6] * 25] * 2
    async with engine_for(tiny_model) as engine:
        sizes = record_forward_passes(engine)
        group = asyncio.gather(
            *(
                engine.generate(ModelInput(prompt), Sampling(30, seed=seed))
                for seed, prompt in enumerate(prompts)
            )
        )
        while engine.sampled_tokens < 60:
            await asyncio.sleep(0)
        await engine.swap(tiny_model, 1)
        for prompt, answer in zip(prompts, await group, strict=True):
            assert (
                worst_logprob_gap(
                    {0: tiny_model, 1: tiny_model}, prompt, answer.ids, answer.logprobs, answer.versions
                )
                < 1e-3
            )
    assert max(sizes) < 20 + 25 + 30


async def test_a_cancelled_answer_stops_costing_tokens(tiny_model):
    async with engine_for(tiny_model) as engine:
        abandoned = asyncio.create_task(engine.generate(ModelInput([5]), Sampling(1000)))
        await engine.generate(ModelInput([5]), Sampling(3))
        abandoned.cancel()
        await engine.generate(ModelInput([5]), Sampling(3))
        sizes = record_forward_passes(engine)
        await engine.generate(ModelInput([5]), Sampling(3))
    assert sizes == [1, 1, 1]


@pytest.mark.slow
async def test_a_tiny_model_generates_swaps_in_and_trains_on_a_32k_token_answer(tmp_path):
    """Decoding it all would take a minute, so its middle is written in just before the swap reads it."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 8}
    model = make_model(tmp_path / "0", max_position_embeddings=1 << 16, num_hidden_layers=1, **shape)
    learner, prompt, middle = Learner(config_for(model), model, False), [5, 6, 7], slice(8, 32740)
    learner.publish(tmp_path / "1", 1)
    async with engine_for(model) as engine:
        short = await engine.generate(ModelInput(prompt), Sampling(4))
        generating, forget = engine.generate(ModelInput(prompt), Sampling(32768)), engine._decoder.forget

        def write_the_middle_and_forget():
            completion, size = engine._decoder.generations[0].completion, middle.stop - middle.start
            completion.ids[middle.start :] = random.Random(0).choices(range(len(TOKENS)), k=size)
            completion.logprobs[middle.start :], completion.versions[middle.start :] = [0] * size, [0] * size
            forget()

        engine._decoder.forget, long = write_the_middle_and_forget, asyncio.create_task(generating)
        await sample_more(engine, middle.start)
        await engine.swap(tmp_path / "1", 1)
        long = await long
    with torch.no_grad():  # not `plain_model`, whose attention would need gigabytes
        plain = plain_logprobs(AutoModelForCausalLM.from_pretrained(model), prompt, long.ids).tolist()
    long.logprobs[middle] = plain[middle]
    assert long.logprobs == pytest.approx(plain, abs=1e-4) and long.versions == [0] * 32740 + [1] * 28
    answers = [Answer.of(done.ids, done.logprobs, done.versions, len(done.ids)) for done in (short, long)]
    metrics = learner.step([Group(raw_prompt_ids=pack_ids(prompt), answers=answers)])
    assert metrics["trained_tokens"] == 32772 and metrics["logprob_gap"] < 1e-4 and metrics["grad_norm"] > 0
