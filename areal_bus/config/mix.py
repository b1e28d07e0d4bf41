"""Named sources in `data.train` and `data.eval`: how they are written, and their weights.

A source stays a plain mapping that holds only what was given, because a setting that is left out is
inherited, and one that is `null` is not.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

from pydantic import TypeAdapter, ValidationError

from areal_bus.config.base import Section, Sources
from areal_bus.config.reward import RewardConfig
from areal_bus.config.rollout import RolloutConfig

Source = Sources | dict[str, Any]
Schedule = list[tuple[int, float]]  # steps in rising order, each with its weight
OF_ROLLOUT = ("workflow", "max_turns")
REWARD_SECTIONS = [
    name for name, field in RewardConfig.model_fields.items() if isinstance(field.default, Section)
]
NEEDS_NAMES = "needs a name for each source, as in {math: {path: FILE}}"
MAX_SOURCES = 1000
MAX_WEIGHT = 1e15
_NAME = re.compile(r"\w[\w-]{0,63}")
_PATH: TypeAdapter[str | list[str]] = TypeAdapter(Sources, config=Section.model_config)


def long_form(source: Any) -> dict[str, Any]:
    """A source as a mapping, whose `reward` holds settings of that section."""
    if not isinstance(source, dict):
        return {"path": source}
    if source.get("reward") is None or _holds_settings(source["reward"]):
        return source
    return source | {"reward": {"function": source["reward"]}}


def _holds_settings(reward: Any) -> bool:
    """As opposed to a sum. `{judge: 0.5}` is a sum, and `{judge: {rubric: ...}}` a setting."""
    if not isinstance(reward, dict):
        return False
    plain = RewardConfig.model_fields.keys() - REWARD_SECTIONS
    return not reward or any(
        name in plain or (":" not in str(name) and _number(value) is None) for name, value in reward.items()
    )


def checked(setting: str, sources: dict[Any, Any], reading: Collection[str]) -> dict[str, Source]:
    """`null` removes a source. `reading` names the settings of `data` that a source may have."""
    is_mix = setting == "data.train"
    known = ["path", "weight", *reading, "reward", *OF_ROLLOUT]
    known = [key for key in known if is_mix or key not in ("weight", "shuffle", "sampling")]
    sources = {str(name): source for name, source in sources.items() if source is not None}
    if is_mix and not 0 < len(sources) <= MAX_SOURCES:
        raise ValueError(f"{setting} has {len(sources)} sources, but should have from 1 to {MAX_SOURCES}")
    if is_mix and "path" in sources:
        raise ValueError(f"{setting} {NEEDS_NAMES}")
    for name, source in sources.items():
        if is_mix and not _NAME.fullmatch(name):
            raise ValueError(
                f'{setting} has a source called "{name}". A name becomes part of the metrics\' names, so use '
                "up to 64 letters, digits, _ and -, as in {math: {path: FILE, weight: 3}}"
            )
        if is_mix and not isinstance(source, dict | list) and _number(source) is not None:
            raise ValueError(
                f"{setting}.{name} is {source}, but should be a path, or {{path: FILE, weight: N}}"
            )
        whole = _checked_source(f"{setting}.{name}", long_form(source), known)
        sources[name] = whole if isinstance(source, dict) else whole["path"]
    if is_mix:
        _require_a_weight_at_every_step([schedule_of(source) for source in sources.values()])
    return sources


def unknown_setting(place: str, name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    advice = f"Use {place}.{close[0]}" if close else f"It may have {', '.join(known)}"
    return f'{place} has the unknown setting "{name}". {advice}'


def _checked_source(place: str, source: dict[str, Any], known: list[str]) -> dict[str, Any]:
    for key in source:
        if key in RolloutConfig.model_fields and key not in known:
            raise ValueError(f"{place}.{key} cannot differ by source. Set rollout.{key}")
        if key not in known:
            raise ValueError(unknown_setting(place, str(key), known))
    if "path" not in source:
        raise ValueError(f"{place}.path is not set")
    try:
        source = source | {"path": _PATH.validate_python(source["path"])}
    except ValidationError:
        raise ValueError(
            f"{place}.path is {source['path']!r}, but should be a path or a list of paths"
        ) from None
    if "weight" in source:
        source["weight"] = _checked_weight(f"{place}.weight", source["weight"])
    if "reward" in source and not source["reward"]:  # it inherits
        del source["reward"]
    return source


def _checked_weight(place: str, given: Any) -> float | dict[str, float]:
    if not isinstance(given, dict) or not given:
        return _weight(place, given)
    for step in given:
        if not re.fullmatch(r"[0-9]{1,10}", str(step)):
            raise ValueError(f'{place} has the step "{step}", but steps are whole numbers from 0')
    weights = {int(step): _weight(f"{place} at step {step}", weight) for step, weight in given.items()}
    if len(weights) < len(given):
        raise ValueError(f"{place} gives a step twice")
    return {str(step): weights[step] for step in sorted(weights)}


def _weight(place: str, given: Any) -> float:
    weight = _number(given)
    if weight is None or not 0 <= weight <= MAX_WEIGHT:
        raise ValueError(
            f"{place} is {given!r}, but a weight is a number from 0 to {MAX_WEIGHT:g}, or weights by step "
            "such as {0: 0, 100: 1}"
        )
    return weight


def _number(given: Any) -> float | None:
    try:
        return None if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        return None


def schedule_of(source: Source) -> Schedule:
    weight = long_form(source).get("weight", 1.0)
    return [(int(step), at) for step, at in weight.items()] if isinstance(weight, dict) else [(0, weight)]


def weight_at(schedule: Schedule, step: int) -> float:
    """Linear between the given steps, and constant before the first and after the last."""
    if step <= schedule[0][0]:
        return schedule[0][1]
    for (start, first), (end, last) in pairwise(schedule):
        if step < end:
            return first + (last - first) * (step - start) / (end - start)
    return schedule[-1][1]


def shares_at(schedules: dict[str, Schedule], step: int) -> dict[str, float]:
    weights = {name: weight_at(schedule, step) for name, schedule in schedules.items()}
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def turning_points(schedules: Collection[Schedule]) -> Iterator[int]:
    """Step 1, and each later step at which a weight is given."""
    return iter(sorted({1, *(step for schedule in schedules for step, _ in schedule if step)}))


def _require_a_weight_at_every_step(schedules: list[Schedule]) -> None:
    for step in turning_points(schedules):
        if not any(weight_at(schedule, step) for schedule in schedules):
            raise ValueError(f"every weight in data.train is 0 at step {step}, so that step has no tasks")
