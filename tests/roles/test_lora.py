"""Whole runs whose versions are adapters, and runs that start from one."""

import json
import shutil

import pytest

from tests.support.adapters import base_model, make_adapter, own_assets_cache, peft_model  # noqa: F401
from tests.support.models import plain_logprobs
from tests.support.runs import questions, succeed

ADAPTER = "lora={rank: 4, publish: adapter}"


def assert_sampled_from(run, load):
    models = {version: load(folder) for version, folder in run.folder.numbered("weights").items()}
    rows = run.rollouts()
    assert any(max(row["versions"]) > 0 for row in rows)
    for row in rows:
        fresh = {
            version: plain_logprobs(models[version], row["prompt_ids"], row["response_ids"]).tolist()
            for version in set(row["versions"])
        }
        named = [fresh[version][index] for index, version in enumerate(row["versions"])]
        assert row["logprobs"] == pytest.approx(named, abs=1e-3)


def test_adapter_versions_cross_the_network_are_evaluated_and_survive_repair_and_a_branch(run, tmp_path):
    settings = [ADAPTER, "train.lr=1e-2", "staleness.max=1", run.eval_set(questions(4)), "eval.every=3"]
    settings += ["weights.transport=network", f"weights.cache={tmp_path}/cache", "train.checkpoint_every=1"]
    run.finish(*settings)
    version = run.folder.weights(3)
    names = {"adapter_config.json", "adapter_model.safetensors", "areal_bus.json", "manifest.json"}
    assert {path.name for path in version.iterdir()} == names
    run.command("eval", version, "--config", run.folder.config, "--answers", tmp_path / "a.jsonl").succeed()
    row = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    expected = plain_logprobs(peft_model(version), row["prompt_ids"], row["response_ids"]).tolist()
    assert row["logprobs"] == pytest.approx(expected, abs=1e-3)
    assert (
        "different lora.publish"
        in run.command("train", run.config, *settings, "lora.publish=merged").refuse()
    )
    run.command("branch", run.folder.path, tmp_path / "branch", "--step", 2).succeed()
    assert {path.name for path in (tmp_path / "branch/weights/2").iterdir()} == names
    before = (version / "adapter_model.safetensors").read_bytes()
    (version / "adapter_model.safetensors").write_bytes(before[:-1])
    run.command("repair", run.folder.path).succeed()
    run.finish(*settings, "train.steps=5")
    assert (version / "adapter_model.safetensors").read_bytes() == before
    assert_sampled_from(run, peft_model)


def test_check_validates_targets_and_suggests_adapter_versions(run):
    check = run.command("check", run.config, "lora.rank=4")
    check.succeed()
    assert "rank 4 on 14 layers" in check.out and "With lora.publish=adapter" in check.out
    assert (
        'no linear layer called "qproj"'
        in run.command("check", run.config, ADAPTER, "lora.targets=qproj").refuse()
    )


@pytest.mark.families
def test_a_run_that_failed_on_a_mistyped_target_goes_on_once_that_is_corrected(run):
    mistyped = run.command("train", run.config, ADAPTER, "lora.targets=qproj")
    assert mistyped.wait() and 'no linear layer called "qproj"' in mistyped.err
    run.finish(ADAPTER, "lora.targets=q_proj", "staleness.max=0")
    assert_sampled_from(run, peft_model)
    assert "different lora.targets" in run.command("train", run.config, ADAPTER, "train.steps=4").refuse()


@pytest.mark.families
@pytest.mark.parametrize("lora", [[], [ADAPTER]], ids=["full", "lora"])
def test_a_run_starts_from_an_adapter_with_another_as_its_teacher(run, tiny_model, tmp_path, lora):
    start, teacher = (make_adapter(tmp_path / str(seed), tiny_model, seed) for seed in range(2))
    settings = [
        f"model={start}",
        f"teacher.model={teacher}",
        "algorithm.preset=distill",
        "staleness.max=0",
        *lora,
    ]
    check = run.command("check", run.config, *settings)
    check.succeed()
    assert "a LoRA adapter on 14 layers" in check.out
    succeed([*run.start(*settings).values(), run.worker("teacher")])
    assert_sampled_from(run, peft_model if lora else base_model)
    assert run.metrics()[0]["grad_norm"] > 0  # which it would not be if both were only their base
    shutil.rmtree(start)
    make_adapter(start, tiny_model, seed=2)
    assert "different model" in run.command("train", run.config, *settings, "train.steps=4").refuse()
