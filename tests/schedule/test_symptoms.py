"""A run's early warnings."""

import random

import pytest

from areal_bus.config.load import default_config
from areal_bus.records import Answer, Group
from areal_bus.schedule.symptoms import Symptoms
from tests.support.forking import fork_roles
from tests.support.models import make_model


def group(*rewards, cut_off=0):
    answers = [Answer.of([1], [0], [0], reward, truncated=n < cut_off) for n, reward in enumerate(rewards)]
    return Group(answers=answers)


def watch(groups, *settings):
    """What is announced, and what is still a warning at the end."""
    announced = []
    symptoms = Symptoms(default_config(["train.batch_size=8", "train.steps=99", *settings]), announced.append)
    for arrived in groups:
        symptoms.note_group(arrived)
    return announced, symptoms.warnings


def test_answers_that_are_all_cut_off_are_named_once_within_the_first_batch():
    cut_off = group(0, 1, cut_off=2)
    assert watch([cut_off] * 7) == ([], [])
    (warning,), lasting = watch([cut_off] * 50, "rollout.max_new_tokens=48")
    assert "in 8 groups" in warning and "rollout.max_new_tokens, which is 48" in warning
    assert lasting == [warning]
    assert "rollout.max_turn_tokens, which is 5" in watch([cut_off] * 8, "rollout.max_turn_tokens=5")[0][0]


def test_masked_answers_count_as_cut_off_and_not_as_equal():
    (warning,), _ = watch([group(None, None, cut_off=2)] * 8)
    assert "cut off" in warning


def test_a_run_of_one_small_batch_is_warned_too():
    assert len(watch([group(0, 0, cut_off=2)] * 2, "train.batch_size=2", "train.steps=1")[0]) == 2


def test_a_healthy_run_gets_no_warning_for_a_short_streak_and_one_for_a_collapse():
    healthy, dead = group(0, 1, cut_off=1), group(0, 0, cut_off=2)
    assert watch([healthy, *[dead] * 31] * 3) == ([], [])
    announced, lasting = watch([healthy, *[dead] * 32, healthy])
    assert len(announced) == 2 and not lasting


@pytest.mark.parametrize(("reward", "advice"), [(0, "rollout.group_size"), (1, "harder tasks")])
def test_equal_rewards_get_advice_for_too_hard_or_too_easy(reward, advice):
    (warning,), _ = watch([group(reward, reward)] * 8)
    assert "every reward was equal" in warning and advice in warning and "reward.function" in warning


@pytest.mark.parametrize(
    ("preset", "warns"), [("grpo", True), ("rloo", True), ("areal", False), ("ppo", False)]
)
def test_groups_that_differ_only_from_each_other_teach_only_some_algorithms(preset, warns):
    assert bool(watch([group(0, 0), group(1, 1)] * 8, f"algorithm.preset={preset}")[0]) == warns
    assert watch([group(0, 0)] * 8, f"algorithm.preset={preset}")[0]


def test_a_large_gap_at_lag_0_names_the_likely_setting_once():
    announced = []
    symptoms = Symptoms(default_config(["generator.int8=true", "dtype=float32"]), announced.append)
    for gap in (1e-5, 0.03, None):
        symptoms.note_step({"logprob_gap_at_lag_0": gap})
    assert not announced
    for gap in (0.34, None, 0.09, 0.11):
        symptoms.note_step({"logprob_gap_at_lag_0": gap})
    (warning,) = announced
    assert "by 0.34" in warning and "generator.int8=false" in warning and "dtype" not in warning
    symptoms.note_step({"logprob_gap_at_lag_0": 0.01})
    assert not symptoms.warnings


def test_a_large_gap_without_int8_names_the_engine_and_the_precision():
    announced = []
    symptoms = Symptoms(default_config(["generator.engine=vllm", "dtype=bfloat16"]), announced.append)
    symptoms.note_step({"logprob_gap_at_lag_0": 0.34})
    assert "Try generator.engine=torch or dtype=float32" in announced[0]


def watch_steps(rows, *settings):
    announced = []
    symptoms = Symptoms(default_config(list(settings)), announced.append)
    for row in rows:
        symptoms.note_step({"entropy": 1.0, "reward_mean": 0.5, "response_tokens": 800, "samples": 8} | row)
    return announced, symptoms.warnings


@pytest.mark.parametrize(
    ("metric", "level", "words"),
    [("entropy", 1.0, "entropy"), ("reward_mean", 0.5, "mean reward"), ("response_tokens", 800, "length")],
)
@pytest.mark.parametrize("falling_steps", [1, 100])
def test_a_collapse_is_named_once_and_until_it_is_over(metric, level, words, falling_steps):
    chance = random.Random(0)
    shares = [1.0] * 10 + [max(1 - 0.9 * step / falling_steps, 0.1) for step in range(falling_steps + 10)]
    rows = [{metric: level * share * chance.uniform(0.9, 1.1)} for share in shares]
    (warning,), lasting = watch_steps(rows)
    assert f"{words} has fallen" in warning and lasting == [warning]
    assert watch_steps([*rows, *rows[:10]]) == ([warning], [])


def test_a_model_that_only_imitates_may_become_terse_and_sure_but_not_worse():
    rows = [{}] * 10 + [{"entropy": 0.1, "response_tokens": 80, "reward_mean": 0.05}] * 10
    distilling = "algorithm.preset=distill", "teacher.model=org/large"
    for settings in (distilling, ["algorithm.preset=sft"]):
        (warning,), _ = watch_steps(rows, *settings)
        assert "mean reward has fallen" in warning
    assert len(watch_steps(rows, *distilling, "algorithm.reward_weight=1")[0]) == 3


def test_a_large_gap_names_top_p_only_if_the_run_uses_it():
    for top_p in (0.9, 1):
        (warning,), _ = watch_steps([{"logprob_gap_at_lag_0": 0.5}], f"rollout.top_p={top_p}")
        assert ("rollout.top_p=1" in warning) == (top_p < 1)


NOISE = {
    "small batches": lambda chance, _: sum(chance.random() < 0.3 for _ in range(4)) / 4,
    "rare successes": lambda chance, _: (chance.random() < 0.1) * chance.random(),
    "around zero": lambda chance, _: chance.gauss(0, 1),
    "long tails": lambda chance, _: chance.lognormvariate(0, 0.7),
    "late learning": lambda chance, step: (step > 200) * chance.gauss(0.3, 0.15),
    "a slow decline by a third": lambda chance, step: (1 - step / 1200) * chance.uniform(0.95, 1.05),
    "huge": lambda chance, _: chance.choice([1e308, -1e308]),
}


@pytest.mark.parametrize("noise", NOISE)
def test_ordinary_noise_is_no_collapse(noise):
    for chance in map(random.Random, range(10)):
        values = [NOISE[noise](chance, step) for step in range(400)]
        assert watch_steps({"reward_mean": value, "entropy": abs(value)} for value in values) == ([], [])


def test_a_skipped_update_is_named_but_a_step_that_the_user_skips_is_not():
    assert watch_steps([{"skipped_updates": 1}]) == ([], [])
    (warning,), lasting = watch_steps([{"skipped_updates": count, "lr": 1.0} for count in (0, 1, 1, 0)])
    assert "an update was skipped" in warning and not lasting


@pytest.mark.slow
def test_train_prints_the_warning_for_an_engine_whose_logprobs_are_far_off(run, command):
    sharp = make_model(run.home / "sharp", initializer_range=0.6)  # large weights, which int8 rounds badly
    settings = f"model={sharp}", "generator.int8=true", "train.steps=1", "train.batch_size=8"
    train = command("train", run.config, *settings, prepare=(fork_roles,))
    train.succeed()
    assert "warning: the engine's logprobs differ" in train.err and "generator.int8=false" in train.err
