"""Engines swap adapters in mid-answer, leave the base alone, and can start from one."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus import Config, UserError
from areal_bus.engines import adapters, fused_llama
from areal_bus.engines.adapter_check import write_random_adapter
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.engines.swap_check import check_swap
from areal_bus.models.source import find_model
from tests.support.adapters import base_model, make_adapter, own_assets_cache, peft_model  # noqa: F401
from tests.support.engines import ON_VLLM, running_engine, sample_more
from tests.support.models import make_model, plain_logprobs
from tests.support.zoo import ZOO, checkpoint

PROMPT, IDS = [5, 6, 7], list(range(8, 40))
ADAPTER = {"rank": 4, "publish": "adapter"}
ON_VLLM_FOR_FAMILIES = [*ON_VLLM, pytest.mark.families]


@asynccontextmanager
async def checked_engine(model, lora=ADAPTER, dtype="float32", **generator):
    model, settings = find_model(str(model)), {"data": {"train": "unused"}, "generator": generator}
    async with running_engine(
        Config(model=str(model), output="-", dtype=dtype, lora=lora, **settings)
    ) as engine:
        await check_swap(engine, model, context=100)
        yield engine


async def gap(engine, model):
    scores = torch.tensor(await engine.score(ModelInput(PROMPT), IDS))
    return (scores - plain_logprobs(model, PROMPT, IDS)).abs().mean().item()


@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=ON_VLLM_FOR_FAMILIES)])
async def test_each_token_comes_from_the_adapter_that_it_names_without_the_bases_files(tmp_path, name):
    base = make_model(tmp_path / "base", "qwen2")
    versions = [
        make_adapter(tmp_path / "1", base, 1),
        make_adapter(tmp_path / "2", base, 2, target_modules=["v_proj"]),
    ]
    models = [base_model(base), *map(peft_model, versions)]
    prompts = [[3 + index % 37 for index in range(300)], PROMPT]  # the first fills blocks of vLLM's cache
    async with checked_engine(base, engine=name) as engine:
        shutil.rmtree(base)
        answers = asyncio.gather(*(engine.generate(ModelInput(prompt), Sampling(250)) for prompt in prompts))
        for number, version in enumerate(versions, 1):
            await sample_more(engine, 20)
            await engine.swap(version, number)
        completions = [*await answers, await engine.generate(ModelInput(prompts[0]), Sampling(8))]
        assert [set(completion.versions) for completion in completions] == [{0, 1, 2}, {0, 1, 2}, {2}]
        for prompt, completion in zip([*prompts, prompts[0]], completions, strict=True):
            fresh = torch.stack([plain_logprobs(model, prompt, completion.ids) for model in models])
            named = fresh[completion.versions, range(len(completion.ids))]
            assert completion.logprobs == pytest.approx(named.tolist(), abs=1e-3)
            assert completion.logprobs != pytest.approx(fresh[0].tolist(), abs=1e-2)
        before = await engine.score(ModelInput(PROMPT), IDS)
        for number in range(20):
            await engine.swap(versions[number % 2], 3 + number)
        assert await engine.score(ModelInput(PROMPT), IDS) == before


@pytest.mark.parametrize(("dtype", "generator"), [("bfloat16", {}), ("float32", {"int8": True})], ids=str)
async def test_an_adapter_reaches_wide_layers_in_bf16_and_int8(tmp_path, dtype, generator):
    shape = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}  # which oneDNN takes
    base = make_model(tmp_path / "base", dtype=torch.bfloat16, **shape)
    adapter = make_adapter(tmp_path / "1", base, size=0.2)
    async with checked_engine(base, dtype=dtype, engine="torch", **generator) as engine:
        await engine.swap(adapter, 1)
        completion = await engine.generate(ModelInput(PROMPT), Sampling(30))
    right, stale = (
        (plain_logprobs(model, PROMPT, completion.ids) - torch.tensor(completion.logprobs)).abs().mean()
        for model in (peft_model(adapter), base_model(base))
    )
    assert right < 0.15 * stale


@pytest.mark.parametrize(
    ("name", "lora"),
    [("torch", {}), *(pytest.param("vllm", lora, marks=ON_VLLM_FOR_FAMILIES) for lora in ({}, ADAPTER))],
    ids=str,
)
async def test_an_engine_starts_from_an_adapter_and_takes_either_kind_of_version(tmp_path, name, lora):
    base, other = (make_model(tmp_path / f"model-{seed}", seed=seed) for seed in range(2))
    start, later = (make_adapter(tmp_path / str(seed), base, seed, use_rslora=not seed) for seed in range(2))
    async with checked_engine(start, lora, engine=name) as engine:
        assert await gap(engine, peft_model(start)) < 1e-4
        await engine.swap(other, 1)
        assert await gap(engine, base_model(other)) < 1e-4
        await engine.swap(later, 2)
        assert await gap(engine, peft_model(later)) < 1e-4


@pytest.mark.parametrize(
    ("module", "name", "broken", "finding"),
    [
        (adapters, "matrices_for", lambda *_: {}, "an adapter does not change its logprobs"),
        (fused_llama, "has_an_adapter", lambda _: False, "samples with other logprobs than it scores"),
    ],
    ids=["ignored", "not in fused decoding"],
)
async def test_an_adapter_that_is_not_applied_fails_the_check(
    tiny_model, monkeypatch, module, name, broken, finding
):
    monkeypatch.setattr(module, name, broken)
    with pytest.RaisesGroup(pytest.RaisesExc(UserError, match=finding)):
        async with checked_engine(tiny_model, engine="torch"):
            pass


@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=ON_VLLM)])
@pytest.mark.parametrize(
    ("family", "unapplied"),
    [
        *(
            (name, "")
            for name in ("qwen3_moe", "qwen3_next", "qwen3_5", "deepseek_v3", "gemma3_vlm", "gpt_oss")
        ),
        ("qwen3_next", "shared_expert_gate"),
        ("deepseek_v3", "kv_b_proj"),
    ],
)
@pytest.mark.families
async def test_a_family_takes_an_adapter_on_all_of_its_layers(tmp_path, family, unapplied, name):
    """Where vLLM's own LoRA would leave out a layer, it merges instead, and says so."""
    import peft

    if name == "vllm" and ZOO[family].has_towers:
        pytest.importorskip("torchvision", reason="vLLM needs torchvision for this model")
    base = checkpoint(family, tmp_path / "base")
    lora = ADAPTER | {"targets": "all-linear" if unapplied else None}
    with capture_logs() as logs:
        async with checked_engine(base, lora, engine=name) as engine:
            write_random_adapter(tmp_path / "1", engine.adapted_layers, 0.3)
            await engine.swap(tmp_path / "1", 1)
            stale = await gap(engine, base_model(base))
            assert (
                await gap(engine, peft.PeftModel.from_pretrained(base_model(base), tmp_path / "1"))
                < 0.15 * stale
            )
    reasons = [entry["reason"] for entry in logs if "merges the adapter" in entry["event"]]
    assert [unapplied in reason for reason in reasons] == [True] * (name == "vllm" and bool(unapplied)), (
        reasons
    )
