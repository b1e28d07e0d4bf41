"""Noticing early that a run learns nothing, learns from wrong numbers, or gets worse."""

from collections.abc import Callable
from functools import partial
from typing import Any

from areal_bus.config.schema import Config
from areal_bus.records import Group, all_equal
from areal_bus.schedule.evaluation import FULL_MARKS
from areal_bus.schedule.trend import WINDOW, Trend

LARGE_GAP = 0.1  # in mean absolute logprob. Rounding in bf16 gives 0.01 to 0.07.
# In a worker's warning of something that is still running. It counts seconds, and the thing may only be slow.
COUNTDOWN = "given up after"
_FEWEST_GROUPS = 8  # fewer could be alike by chance
_LATER_FACTOR = 4  # once a run has been healthy, a streak must be this much longer
_SKIPPED = (
    "an update was skipped, because its loss or gradient was not finite. No checkpoint is written until "
    "another has been made. If this recurs, lower train.lr."
)
# The share of its best level that each must lose, and what to try then.
_FALLS = {
    "entropy": (2 / 3, "The model has stopped exploring. Lower train.lr, or set algorithm.entropy_bonus."),
    "mean answer length": (1 / 2, "Read some answers with `areal-bus tap RUN --answers`."),
    "mean reward": (1 / 2, "Consider `areal-bus branch` from an earlier checkpoint, with a lower train.lr."),
}


class _Streak:
    """Counts the groups in a row that show a symptom."""

    def __init__(self, limit: int) -> None:
        self._first_limit = self._limit = limit
        self.length = 0

    def add(self, shows_it: bool) -> None:
        self.length = self.length + 1 if shows_it else 0
        if not shows_it:
            self._limit = _LATER_FACTOR * self._first_limit

    @property
    def is_long(self) -> bool:
        return self.length >= self._limit


class Symptoms:
    """A warning goes to `announce` when its symptom appears, and stays in `warnings` while it lasts."""

    def __init__(self, config: Config, announce: Callable[[str], object]) -> None:
        self._config, self._announce = config, announce
        batch = config.train.batch_size
        enough = min(max(batch, _FEWEST_GROUPS), batch * config.train.steps)
        self._cut_off, self._equal = _Streak(enough), _Streak(enough)
        algorithm = config.algorithm.resolved
        self._learns_from_rewards_alone = not (algorithm.teacher_weight or algorithm.is_supervised)
        # Other baselines learn from differences between groups too.
        is_per_group = algorithm.advantage in ("group", "leave_one_out")
        self._compares_groups = not is_per_group or config.rollout.group_size == 1
        self._last_rewards: list[float] = []
        self._solved_groups = 0  # in a row
        # A model that only imitates should become as terse and as sure as its teacher or its rows.
        watched = _FALLS.keys() if algorithm.reward_weight else {"mean reward"}
        self._trends = {name: Trend(_FALLS[name][0]) for name in watched}
        self._warnings: dict[str, str] = {}

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    def note_group(self, group: Group) -> None:
        """Dropped groups count too, because a run that drops them all never takes a step."""
        if group.answers:
            self._cut_off.add(all(answer.truncated for answer in group.answers))
            self._update("cut off", self._cut_off.is_long, self._cut_off_warning)
        if self._learns_from_rewards_alone and (rewards := group.rewards):
            self._equal.add(all_equal(rewards + self._last_rewards if self._compares_groups else rewards))
            self._last_rewards = rewards
            self._solved_groups = self._solved_groups + 1 if min(rewards) >= FULL_MARKS else 0
            self._update("equal", self._equal.is_long, self._equal_warning)

    def note_step(self, metrics: dict[str, Any]) -> None:
        if (gap := metrics.get("logprob_gap_at_lag_0")) is not None:
            # A gap that hovers at the limit would otherwise be announced again and again.
            limit = LARGE_GAP / 2 if "gap" in self._warnings else LARGE_GAP
            self._update("gap", gap > limit, lambda: self._gap_warning(gap))
        if "lr" in metrics:  # a step in train.skip_steps has none
            self._update("skipped", bool(metrics["skipped_updates"]), lambda: _SKIPPED)
        tokens, samples = metrics.get("response_tokens"), metrics.get("samples")
        values = {
            "entropy": metrics.get("entropy"),
            "mean answer length": tokens / samples if tokens and samples else None,
            "mean reward": metrics.get("reward_mean"),
        }
        for name, trend in self._trends.items():
            if (value := values[name]) is not None:
                trend.add(value)
                self._update(name, trend.has_fallen, partial(self._fall_warning, name))

    def _fall_warning(self, name: str) -> str:
        trend = self._trends[name]
        return (
            f"the {name} has fallen from {trend.best:.3g} to {trend.level:.3g} "
            f"(medians of {WINDOW} steps). {_FALLS[name][1]}"
        )

    def _update(self, symptom: str, is_present: bool, warning: Callable[[], str]) -> None:
        if not is_present:
            self._warnings.pop(symptom, None)
        elif symptom not in self._warnings:
            self._warnings[symptom] = warning()
            self._announce(self._warnings[symptom])

    def _cut_off_warning(self) -> str:
        rollout = self._config.rollout
        limits = f"rollout.max_new_tokens, which is {rollout.max_new_tokens}"
        if rollout.max_turn_tokens and rollout.max_turn_tokens < rollout.max_new_tokens:
            limits = f"rollout.max_turn_tokens, which is {rollout.max_turn_tokens}, and {limits}"
        return (
            f"every answer in {self._cut_off.length} groups in a row was cut off before its end. "
            f"Raise {limits}."
        )

    def _equal_warning(self) -> str:
        groups = self._equal.length
        where = "across" if self._compares_groups else "within each of"
        finding = f"every reward was equal {where} {groups} groups in a row, which teaches the model nothing."
        if self._solved_groups >= groups:
            return f"{finding} All got full marks: use harder tasks in data.train, or mend reward.function."
        return (
            f"{finding} Try reward.function with `areal-bus check`, and read the answers with "
            "`areal-bus tap RUN --answers`. If the tasks are too hard, raise rollout.group_size, or use "
            "easier ones in data.train."
        )

    def _gap_warning(self, gap: float) -> str:
        generator = self._config.generator
        suspects = {  # only the workers know what `auto` became
            "generator.swap=recompute": generator.swap == "keep_cache",
            "generator.engine=torch": generator.engine != "torch",
            "dtype=float32": self._config.dtype != "float32",
            "rollout.top_p=1": self._config.rollout.top_p < 1,
        }
        changes = " or ".join(change for change, applies in suspects.items() if applies)
        advice = f"Try {changes or 'another generator.engine'}, if that is not in use already."
        if generator.int8:
            advice = "Set generator.int8=false, unless its speed is worth that."
        return (
            f"the engine's logprobs differ from the trainer's by {gap:.2f} on average at lag 0, where both "
            f"have the same weights. The model is trained on answers from another policy. {advice}"
        )
