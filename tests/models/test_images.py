"""Images in the trainer and the engines, against plain transformers."""

import asyncio
import statistics
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from areal_bus.engines import decoders, torch_engine
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.engines.swap_check import check_swap
from areal_bus.engines.vllm_images import VllmImages
from areal_bus.errors import UserError
from areal_bus.images import image_spans
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.models.causal import CausalModel
from areal_bus.models.towers import tower_parameters
from areal_bus.models.vision import RecentTensors, Vision
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from areal_bus.weights.tensors import whole
from tests.support.engines import ON_VLLM, running_engine, sample_more
from tests.support.models import make_model
from tests.support.seeing import (
    OTHER_WIDE,
    TALL,
    WIDE,
    batch_of,
    checkpoint,
    config_for,
    episodes,
    load_plain,
    plain_logprobs,
    processor_of,
    shown,
    words,
)
from tests.support.teams import on_ranks
from tests.support.vision import image

OTHERS = ["smolvlm", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "gemma3_vlm", "gemma4_vlm", "mistral3"]
each_family = pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.families) for name in OTHERS)]
)
TRAINS_TOWER = {"train_tower": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}

    def model(family, seed=0):
        if (family, seed) not in folders:
            folders[family, seed] = checkpoint(family, tmp_path_factory.mktemp(family), seed)
        return folders[family, seed]

    return model


def on_policy_batch(model, output, groups=None):
    plain = load_plain(model).requires_grad_(False)
    return batch_of(
        groups or episodes(model), lambda *call: plain_logprobs(plain, model, *call).tolist(), output
    )


def plain_gradients(model):
    plain, terms = load_plain(model), []
    for group in episodes(model):
        rewards = [float(index**2) for index in range(len(group))]
        for reward, calls in zip(rewards, group, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            terms += [advantage * plain_logprobs(plain, model, *call) for call in calls]
    (-torch.cat(terms).mean()).backward()
    return {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}


def gradients(ranks, config, batch):
    learner = Learner(config, config.model, False, ranks)
    learner.step(batch)
    return {name: whole(weight.grad) for name, weight in learner.policy.trained().items()}


def assert_same_gradients(found, expected):
    for name, gradient in found.items():
        wanted = expected.get(name, torch.zeros_like(gradient))
        torch.testing.assert_close(
            gradient, wanted, atol=2e-5 + 1e-3 * wanted.abs().max().item(), rtol=0, msg=name
        )


def logprob_gap(learner, batch):
    (tokens,) = learner.plan(learner.advantages(batch))
    with torch.no_grad():
        return (learner.forward(tokens).logprobs_N - tokens.behaviour_N).abs().max()


@contextmanager
def counting_tower_passes():
    with mock.patch.object(Vision, "_encode", autospec=True, side_effect=Vision._encode) as encode:
        yield encode


@torch.no_grad()
def worst_gap(folders, prompt, completion):
    fresh = {
        version: plain_logprobs(load_plain(folders[version]), folders[0], prompt, completion.ids)
        for version in set(completion.versions)
    }
    found = enumerate(zip(completion.logprobs, completion.versions, strict=True))
    return max(abs(logprob - fresh[version][index]) for index, (logprob, version) in found)


def until_a_placeholder(model, tokens, seed):
    """Plain transformers cannot read a sampled one."""
    return Sampling(tokens, seed=seed, stop_ids=frozenset([processor_of(model).token]))


@pytest.mark.table(column="images")
@each_family
def test_packed_logprobs_and_gradients_equal_plain_transformers(family, models, tmp_path):
    model = models(family)
    batch = on_policy_batch(model, tmp_path)
    learner = Learner(
        config_for(model, tmp_path, images=TRAINS_TOWER, train={"max_grad_norm": 1e9}), model, False
    )
    assert learner.policy.model.packs
    with counting_tower_passes() as encode:
        assert logprob_gap(learner, batch) < 1e-4
    assert encode.call_count == 3
    learner.step(batch)
    found = {name: weight.grad for name, weight in learner.policy.trained().items()}
    expected = plain_gradients(model)
    assert expected.keys() <= found.keys() and expected.keys() & tower_parameters(learner.pretrained).keys()
    assert_same_gradients(found, expected)


async def check_an_engine(folders, config, limit, on_gpu=False):
    parts = [(3, WIDE, 2), (3, OTHER_WIDE, 2), (3, WIDE, 2), (7,), (3, WIDE, 2, TALL, 5)]
    prompts = [shown(folders[0], *part) for part in parts]

    enough = 200

    async def generate(prompt, tokens, seed=0):
        sampling = replace(until_a_placeholder(folders[0], tokens, seed), should_stop=is_enough)
        return await engine.generate(ModelInput.of(prompt), sampling)

    def is_enough(ids):
        """Answers go on until some tokens after the swap, however long that takes."""
        return len(ids) >= enough

    async with running_engine(config, on_gpu=on_gpu) as engine:
        await check_swap(engine, folders[0], context=64)
        running = asyncio.gather(*(generate(prompt, 200, seed) for seed, prompt in enumerate(prompts)))
        await sample_more(engine, 10)
        await engine.swap(folders[1], 1)
        enough = engine.sampled_tokens // len(prompts) + 12
        completions = await running
        assert any(set(completion.versions) == {0, 1} for completion in completions)
        # Later turns, which start with cached tokens
        for picture in (TALL, WIDE):
            prompts.append([*prompts[0], *completions[0].ids[:-1], *shown(folders[0], 2, picture, 3)])
            completions.append(await generate(prompts[-1], 4))
        replies = [words(3, seed) for seed in range(len(prompts))]
        scores = await asyncio.gather(*map(engine.score, map(ModelInput.of, prompts), replies))
    for prompt, completion in zip(prompts, completions, strict=True):
        assert worst_gap(folders, prompt, completion) < limit
    plain = load_plain(folders[1])
    for prompt, reply, found in zip(prompts, replies, scores, strict=True):
        assert found == pytest.approx(plain_logprobs(plain, folders[0], prompt, reply).tolist(), abs=limit)


@pytest.mark.table(column="images")
@each_family
@pytest.mark.parametrize(
    "packs", [True, pytest.param(False, marks=pytest.mark.families)], ids=["batched", "solo"]
)
async def test_a_swap_in_mid_answer_gives_the_new_logprobs(family, packs, models, monkeypatch):
    folders = [models(family), models(family, seed=1)]
    monkeypatch.setattr(decoders, "CPU_PREFILL_TOKENS", 20)
    if not packs:
        monkeypatch.setattr(CausalModel, "try_flash_attention", lambda model, *_: model.stop_packing())
    await check_an_engine(folders, config_for(folders[0]), limit=1e-3)


@pytest.mark.families
@pytest.mark.table(column="images_vllm")
@pytest.mark.parametrize("family", [pytest.param(name, marks=ON_VLLM) for name in ("qwen3_vl", *OTHERS)])
async def test_a_swap_in_mid_answer_gives_the_new_logprobs_on_vllm(family, models, record_property):
    from vllm.model_executor.models import registry

    pytest.importorskip("torchvision", reason="vLLM needs torchvision, which `make vllm-cpu` installs")
    folders, on_gpu = [models(family), models(family, seed=1)], torch.cuda.is_available()
    record_property("on_gpu", on_gpu)
    vllm = {} if on_gpu else {"kv_cache_memory_bytes": 1 << 27}
    generator = {"engine": "vllm", "max_concurrent": 8, "gpu_memory": 0.3, "vllm": vllm}
    config = config_for(folders[0], dtype="float32", generator=generator)
    if refusal := VllmImages(config, folders[0], on_gpu).refusal:
        assert family.startswith("gemma") and "on a CPU" in refusal
        pytest.skip("it needs a GPU")
    in_bf16 = family.startswith("qwen3_5")  # vLLM's linear attention has no other precision
    record_property("cell", "yes, in bf16" if in_bf16 else "yes")
    # vLLM would import itself again in a new process, to look at each class that it has not met.
    in_this_process = mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect())
    with nullcontext() if on_gpu else in_this_process:
        await check_an_engine(folders, config, limit=0.25 if in_bf16 else 5e-3, on_gpu=on_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3_vlm"])
async def test_a_gpu_reads_images_in_bf16(family, models, tmp_path):
    folders = [models(family), models(family, seed=1)]
    generator = {"engine": "torch", "gpu_memory": 0.3}
    config = config_for(folders[0], tmp_path, dtype="bfloat16", images=TRAINS_TOWER, generator=generator)
    await check_an_engine(folders, config, limit=0.25, on_gpu=True)
    learner, batch = Learner(config, folders[0], True), on_policy_batch(folders[0], tmp_path)
    learner.reserve_memory(context=256)
    assert logprob_gap(learner, batch) < 0.25
    assert learner.step(batch)["grad_norm"] > 0


@each_family
async def test_a_sampled_placeholder_is_an_ordinary_token(family, models, tmp_path):
    model = models(family)
    reply = [7, processor_of(model).token, 8, 9]
    with_image, text = shown(model, 3, WIDE, 2), shown(model, 5)
    groups = [[[(prompt, reply)], [(prompt, reply[1:])]] for prompt in (with_image, text)]
    found = {}
    async with running_engine(config_for(model)) as engine:
        for prompt, ids in (call for group in groups for (call,) in group):
            found[tuple(prompt), tuple(ids)] = await engine.score(ModelInput.of(prompt), ids)
        decoded = await engine.generate(ModelInput.of([*with_image, *reply[:2]]), Sampling(1))
        scored = await engine.score(ModelInput.of(with_image), [*reply[:2], *decoded.ids])
    assert decoded.logprobs == pytest.approx(scored[-1:], abs=1e-4)
    alone = (
        load_plain(model)(input_ids=torch.tensor([text + reply]))
        .logits[0, len(text) - 1 : -1]
        .log_softmax(-1)
    )
    assert found[tuple(text), tuple(reply)] == pytest.approx(alone[range(4), reply].tolist(), abs=1e-4)
    batch = batch_of(groups, lambda prompt, ids: found[tuple(prompt), tuple(ids)], tmp_path)
    assert logprob_gap(Learner(config_for(model, tmp_path), model, False), batch) < 1e-4


async def test_a_frozen_tower_reads_each_image_once_and_is_published_as_it_was(models, tmp_path):
    model, algorithm = models("smolvlm"), {"preset": "ppo", "kl_penalty": 0.1}
    batch, version = on_policy_batch(model, tmp_path), tmp_path / "version"
    config = config_for(model, tmp_path, algorithm=algorithm, train={"minibatches": 2, "lr": 1e-2})
    learner = Learner(config, model, False)
    with counting_tower_passes() as encode:
        assert learner.step(batch)["grad_norm"] > 0
    assert encode.call_count == 3
    assert not any(
        weight in learner.optimizer.state for weight in tower_parameters(learner.pretrained).values()
    )
    learner.publish(version, 1)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, version))
    unchanged = {name for name in before if torch.equal(before[name].float(), after[name])}
    assert unchanged == {name for name in before if "vision_model" in name or "connector" in name}

    prompt = shown(model, 3, WIDE, 2)
    async with running_engine(config) as engine:
        with counting_tower_passes() as encode:
            await engine.generate(ModelInput.of(prompt), Sampling(1))
            await engine.swap(version, 1)
            completion = await engine.generate(ModelInput.of(prompt), until_a_placeholder(model, 4, seed=0))
    assert encode.call_count == 1
    assert worst_gap([model, version], prompt, completion) < 1e-3


async def test_answers_come_before_all_the_images_that_wait_are_read(models, monkeypatch):
    model, read_so_far = models("smolvlm"), []
    monkeypatch.setattr(torch_engine, "CPU_PREFILL_TOKENS", 1)
    prompts = [ModelInput.of(shown(model, 2, picture, 2)) for picture in (WIDE, TALL, OTHER_WIDE)]
    sampling = Sampling(1, should_stop=lambda _: bool(read_so_far.append(encode.call_count)))
    async with running_engine(config_for(model)) as engine:
        with counting_tower_passes() as encode:
            await asyncio.gather(*(engine.generate(prompt, sampling) for prompt in prompts for _ in range(2)))
    assert read_so_far == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("train_tower", [False, True])
def test_lora_learns_from_images_and_its_reference_sees_them(models, tmp_path, train_tower):
    model = models("qwen3_vl")
    batch, algorithm = on_policy_batch(model, tmp_path), {"kl_penalty": 0.1}
    settings = {"lora": {"rank": 2}, "images": {"train_tower": train_tower}, "train": {"lr": 1e-2}}
    learner = Learner(config_for(model, tmp_path, algorithm=algorithm, **settings), model, False)
    learner.step(batch)
    moved = [name for name, weight in learner.policy.trained().items() if weight.grad.any()]
    assert moved and any("visual" in name for name in moved) == train_tower
    (tokens,) = plan = learner.plan(learner.advantages(batch))
    learner._run_proximal_passes([plan])
    assert (tokens.reference_N - tokens.behaviour_N).abs().max() < 1e-4 < logprob_gap(learner, batch)


def gradients_of_each(ranks, cases):
    return [gradients(ranks, config, batch) for config, batch in cases]


@pytest.mark.slow
@each_family
def test_the_gradient_does_not_depend_on_which_rank_has_images(family, models, tmp_path):
    model = models(family)
    uneven = on_policy_batch(model, tmp_path)
    one_image = on_policy_batch(
        model, tmp_path, [[[(shown(model, 3, WIDE, 2), [5])], [(shown(model, 9), [6])]]]
    )
    train = {"max_grad_norm": 1e9, "micro_batch_tokens": 32, "activation_checkpointing": True}
    trained, frozen = (
        config_for(model, tmp_path, images=images, train=train) for images in (TRAINS_TOWER, {})
    )
    cases = [(trained, uneven), (trained, one_image), (frozen, uneven)]
    expected = [plain_gradients(model), gradients(ALONE, trained, one_image), plain_gradients(model)]
    for of_a_rank in on_ranks(2, tmp_path, gradients_of_each, cases):
        for found, wanted in zip(of_a_rank, expected, strict=True):
            assert_same_gradients(found, wanted)


@pytest.mark.slow
@pytest.mark.families
@pytest.mark.parametrize("family", ["smolvlm", "gemma4_vlm"])
def test_ranks_agree_in_bf16_and_with_lora(family, models, tmp_path):
    model = models(family)
    batch = on_policy_batch(model, tmp_path)
    cases = [
        (config_for(model, tmp_path, dtype="bfloat16", lora=lora, images=images), batch)
        for lora in ({}, {"rank": 2})
        for images in ({}, TRAINS_TOWER)
    ]
    sharded, _ = on_ranks(2, tmp_path, gradients_of_each, cases)
    for found, wanted in zip(sharded, gradients_of_each(ALONE, cases), strict=True):
        ours, alone = (torch.cat([of[name].flatten() for name in wanted]) for of in (found, wanted))
        assert torch.cosine_similarity(ours, alone, dim=0) > 0.95


@pytest.mark.parametrize("train_tower", [False, True])
def test_the_memory_that_is_reserved_counts_the_tower(models, train_tower):
    model = models("smolvlm")
    config = config_for(model, images={"train_tower": train_tower}, train={"micro_batch_tokens": 128})
    learner = Learner(config, model, False)
    with counting_tower_passes() as encode:
        learner.reserve_memory(context=64)
    assert encode.call_count == (2 if train_tower else 1)


@pytest.mark.parametrize(
    ("family", "broken"),
    [
        ("qwen3_vl", {"_positions": lambda _, segment: torch.arange(segment.end).repeat(3, 1)}),
        ("qwen3_vl", {"_features": lambda vision, placed: vision._encode(placed.image).flip(1)}),
    ],
    ids=["positions", "features"],
)
async def test_a_family_that_we_get_wrong_refuses_images_and_reads_text(family, broken, models):
    model = models(family)
    with mock.patch.multiple(Vision, **broken):
        async with running_engine(config_for(model)) as engine:
            with pytest.raises(UserError, match=r"cannot read them: .*(positions differ|other results)"):
                await engine.generate(ModelInput.of(shown(model, 2, WIDE, 2)), Sampling(1))
            assert (await engine.generate(ModelInput.of(shown(model, 4)), Sampling(1))).ids


def test_a_text_model_has_no_tower_to_train(tmp_path):
    model = make_model(tmp_path / "model")
    with pytest.raises(UserError, match=r"images\.train_tower .* reads only text"):
        Learner(config_for(model, images=TRAINS_TOWER), model, False)


def test_the_trainer_refuses_an_image_that_is_damaged_or_has_other_tokens(models, tmp_path):
    model = models("smolvlm")
    batch = on_policy_batch(model, tmp_path)
    unsplit = config_for(model, tmp_path, images={"processor": {"do_image_splitting": False}})
    with pytest.raises(UserError, match="this model makes 4 of it"):
        Learner(unsplit, model, False).step(batch)
    RunFolder(tmp_path).image(WIDE.digest).write_bytes(TALL.data)
    with pytest.raises(Damaged):
        Learner(config_for(model, tmp_path), model, False).step(batch)


def test_kept_features_stay_within_their_limit():
    kept, made = RecentTensors(limit_bytes=8), []
    for digest in "abacab":
        kept.get(digest, lambda digest=digest: made.append(digest) or torch.zeros(1))
    assert made == ["a", "b", "c", "b"] and len(kept) == 2


async def test_an_image_of_one_token_is_read_as_it_is_beside_another(models):
    model, dot = models("mistral3"), image(4, (28, 28))
    prompt = shown(model, 2, dot, 2)
    async with running_engine(config_for(model)) as engine:
        await engine.generate(ModelInput.of(prompt), Sampling(1))
        prompt += shown(model, image(5, (28, 28)), 3)  # plain transformers fails on one alone
        completion = await engine.generate(ModelInput.of(prompt), until_a_placeholder(model, 4, 0))
    assert len(image_spans(prompt)) == 2 and worst_gap({0: model}, prompt, completion) < 1e-4
