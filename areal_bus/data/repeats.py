"""Telling which rows of an evaluation set are the same task, repeated so that it is sampled often."""

import json
import re
from collections.abc import Iterable
from typing import Any

import xxhash

from areal_bus.config.reward_names import BUILT_IN
from areal_bus.config.schema import Config
from areal_bus.data.choices import RightChoice
from areal_bus.data.layouts import Reading
from areal_bus.data.own_scoring import gym_scoring
from areal_bus.data.references import references

# id, ID, task_id, sampleIdx, "Unnamed: 0" and __index_level_0__, but not "grid" or "answer_index".
_NUMBERS_ROWS = re.compile(
    r"(?!(?i:answer|label|correct|target|gold))"
    r"(?:(?i:(?:.*[\s_-])?(?:u?u?id|idx|index)|qid|no\.?|#|row|sample|repeat|rep|copy|unnamed: \d+|__index.*)"
    r"|.*[a-z](?:Id|ID|Idx|Index))"
)


def find_repeats(readings: Iterable[Reading], config: Config) -> dict[int, int]:
    """The index of each row that repeats an earlier one, with the index of the first."""
    firsts: dict[bytes, int] = {}
    repeats = {}
    for index, reading in enumerate(readings):
        first = firsts.setdefault(xxhash.xxh3_128_digest(_task_key(reading, config).encode()), index)
        if first != index:
            repeats[index] = first
    return repeats


def _task_key(reading: Reading, config: Config) -> str:
    """Equal for two rows when neither the model nor the reward can have a reason to tell them apart."""
    answer = reading.answer
    if gym_scoring(reading.row):
        graded_by = {"question": reading.row.get("question")}
    elif config.rollout.runs_users_code and answer is None and not reading.tests:
        graded_by = reading.row  # the id may be all that tells an environment which task to set
    elif config.rollout.runs_users_code or config.reward.weights.keys() - set(BUILT_IN):
        graded_by = _without_ids(reading.row)
    else:
        reference = answer.as_column() if isinstance(answer, RightChoice) else references(answer)
        graded_by = {"reference": reference, "tests": repr(reading.tests)}
    return json.dumps([reading.prompt.as_json(), graded_by], sort_keys=True, default=str)


def _without_ids(row: dict[str, Any]) -> dict[str, Any]:
    """verl keeps a row's index inside extra_info."""
    return {
        name: _without_ids(value)
        if isinstance(value, dict) and name in ("extra_info", "metadata", "meta")
        else value
        for name, value in row.items()
        if not (_NUMBERS_ROWS.fullmatch(name) and isinstance(value, int | str))
    }
