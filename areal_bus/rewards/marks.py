"""From what reward functions return to an answer's score."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from areal_bus.config.reward_names import BUILT_IN, short_names
from areal_bus.config.schema import RewardConfig
from areal_bus.events import Mark, Score
from areal_bus.records import REASON, Logged

# Its square, summed over a batch's tokens, still fits in float32.
LARGEST_REWARD = 1e15
TOO_LARGE = f"beyond the limit of -{LARGEST_REWARD:g} to {LARGEST_REWARD:g}"
_LONGEST_LOGGED_TEXT = 500
_LONGEST_REASON = 4000
_LARGEST_LOGGED_NUMBER = 1e38  # a model's guess may be logged, and the sum of larger ones could overflow


class BadResult(Exception):
    pass


def mark_of(result: Any, logged: Mapping[str, Any], may_abstain: bool) -> Mark:
    """`result` is a number, or a mapping with a score. A reward that may abstain does so with None or NaN."""
    value, others = result, {}
    if isinstance(result, Mapping):
        key = "score" if "score" in result else "reward"
        value = result.get(key)
        others = {name: item for name, item in result.items() if name != key}
    score = _number(value)
    if may_abstain and (result is None or (score is not None and math.isnan(score))):
        return Mark(score=None, logged=_storable(logged))
    if score is None or not math.isfinite(score):
        raise BadResult(f"returned {result!r:.200}, not a finite number")
    if abs(score) > LARGEST_REWARD:
        raise BadResult(f"returned {score:g}, which is {TOO_LARGE}")
    accuracy = _number(others.get("acc"))
    if accuracy is not None and not math.isfinite(accuracy):
        accuracy = None
    if accuracy is not None and abs(accuracy) > LARGEST_REWARD:
        raise BadResult(f'returned {accuracy:g} as "acc", which is {TOO_LARGE}')
    return Mark(score=score, accuracy=accuracy, logged=_storable({**logged, **others}))


def as_scores(results: Any, answers: int, or_one: bool) -> list[Any]:
    if isinstance(results, Iterable) and not isinstance(results, str | Mapping):
        results = list(results)
        if len(results) == answers or (or_one and len(results) == 1):
            return list(results)
    raise BadResult(f"returned {results!r:.200}, not a list of {answers}: one score for each completion")


def total(config: RewardConfig, key: str, marks: Mapping[str, Mark]) -> Score:
    """The weighted sum of the functions that apply. `marks` has every function, by its short name."""
    reward = 0.0
    parts: dict[str, float] = {}
    logged: Logged = {}
    accuracies: list[float | None] = []
    for spec, name in short_names(config).items():
        if (mark := marks.get(name)) is None:
            return Score(
                key=key, error=f"{name} cannot be called alike on all rows of the group: their columns differ"
            )
        logged |= {f"{name}/{what}": value for what, value in mark.logged.items()}
        if mark.score is None:
            continue
        if abs(weighted := config.weights[spec] * mark.score) > LARGEST_REWARD:
            return Score(key=key, error=f"{name} gave {mark.score:g}, which with its weight is {TOO_LARGE}")
        reward += weighted
        # A built-in reward that comes first is the accuracy already, so no later `acc` replaces it.
        if mark.accuracy is not None or (not parts and spec in BUILT_IN):
            accuracies.append(mark.accuracy)
        parts[name] = mark.score
    if not parts:
        return Score(key=key, error="every reward function returned None, so none applies to this row")
    if abs(reward) > LARGEST_REWARD:
        return Score(key=key, error=f"the weighted sum of {parts} is {TOO_LARGE}")
    shown = {} if list(config.weights.values()) == [1] else parts
    return Score(key=key, reward=reward, parts=shown, accuracy=next(iter(accuracies), None), logged=logged)


def _number(value: Any) -> float | None:
    if hasattr(value, "__float__") and not isinstance(value, str):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # such as an array of several
            return float(value)
    return None


def _storable(values: Mapping[str, Any]) -> Logged:
    stored: Logged = {}
    for name, value in values.items():
        if name == REASON and isinstance(value, str):
            stored[REASON] = value if len(value) <= _LONGEST_REASON else f"{value[: _LONGEST_REASON - 3]}..."
        elif isinstance(value, bool | np.bool_):
            stored[str(name)] = bool(value)
        elif (number := _number(value)) is not None and abs(number) < _LARGEST_LOGGED_NUMBER:
            stored[str(name)] = number
        elif value is not None:
            try:
                stored[str(name)] = str(value)[:_LONGEST_LOGGED_TEXT]
            except ValueError as error:  # Python refuses to write out a huge integer
                stored[str(name)] = str(error)
    return stored
