"""The algorithms in whole runs."""

import multiprocessing
import statistics
from collections import defaultdict
from unittest import mock

import pytest
import torch

from tests.support import processes
from tests.support.batches import trainable_copy
from tests.support.engines import ON_VLLM
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import succeed
from tests.support.vllm_forks import spawning_by_fork


@pytest.mark.parametrize("preset", ["dapo", "staleness_ppo"])
def test_a_preset_makes_a_tiny_model_learn_through_the_bus(run, preset):
    """These two need more of a run than its batches: refilling, and lags. tests/learning has the others."""
    steps = 26 if preset == "dapo" else 20  # its overlong penalty first teaches the model to stop early
    settings = f"steps: {steps}, batch_size: 2, minibatches: 2, lr: 2e-3, warmup_steps: 2"
    run.finish(
        f"algorithm.preset={preset}", f"train={{{settings}}}", "rollout={group_size: 8, max_new_tokens: 8}"
    )
    metrics = run.metrics()
    rewards = [row["reward_unfiltered"] for row in metrics]
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:3]) + 0.2
    assert [row["lr"] for row in metrics[:3]] == [1e-3, 2e-3, 2e-3]
    assert metrics[0]["logprob_gap_at_lag_0"] < 1e-5 and metrics[-1]["entropy"] < metrics[0]["entropy"]


def test_refilling_replaces_groups_with_no_signal_and_the_figures_still_count_them(run):
    run.finish("algorithm.refill=true", "rollout={group_size: 2, max_new_tokens: 2}", "train.steps=6")
    rollouts, metrics, rewards = run.rollouts(), run.metrics(), defaultdict(set)
    for row in rollouts:
        rewards[row["lease"], row["fate"]].add(row["reward"])
    assert {(fate, len(seen)) for (_, fate), seen in rewards.items()} == {("trained", 2), ("no_signal", 1)}
    dropped = [row["dropped"].get("no_signal", 0) for row in metrics]
    assert [row["no_signal_share"] for row in metrics] == pytest.approx(
        [count / (count + 2) for count in dropped]
    )
    total = sum(
        row["reward_unfiltered"] * 2 * (2 + count) for row, count in zip(metrics, dropped, strict=True)
    )
    assert total == pytest.approx(sum(row["reward"] for row in rollouts))
    assert all(row["samples"] == 4 for row in metrics)
    truncated = sum(
        row["truncated_share"] * 2 * (2 + count) for row, count in zip(metrics, dropped, strict=True)
    )
    assert truncated == pytest.approx(sum(row["truncated"] for row in rollouts)) and truncated > 0


def start_generator(run, engine):
    if engine == "torch":
        return run.worker("generator")
    # From this process, which unlike the fork server has imported vLLM.
    with spawning_by_fork(), mock.patch.object(processes, "FORKS", multiprocessing.get_context("spawn")):
        return run.worker("generator")


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=ON_VLLM)])
def test_lora_learns_and_leaves_a_plain_model_and_its_adapter(run, tiny_model, engine):
    import peft

    lora = "lora={rank: 8, targets: [v_proj, o_proj, down_proj]}"
    settings = lora, "train={steps: 16, lr: 1e-2}", "rollout={group_size: 8, max_new_tokens: 8}"
    controller = run.controller(*settings, f"generator.engine={engine}", "dtype=float32")
    succeed([controller, start_generator(run, engine), run.worker("reward"), run.worker("trainer")])
    rewards = [row["reward_mean"] for row in run.metrics()]
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:3]) + 0.15
    assert run.worst_logprob_gap() < 1e-3
    final, first = plain_model(run.folder.final), plain_model(tiny_model).state_dict()
    moved = {
        name.split(".")[-2] for name, weight in final.state_dict().items() if not weight.equal(first[name])
    }
    assert moved == {"v_proj", "o_proj", "down_proj"}
    adapted = peft.PeftModel.from_pretrained(trainable_copy(tiny_model), run.folder.final / "adapter")
    torch.testing.assert_close(
        *(plain_logprobs(model, [4, 5], [6, 7]) for model in (adapted, final)), atol=1e-4, rtol=0
    )
    assert "different lora.rank" in run.command("train", run.config, *settings, "lora.rank=4").refuse()
