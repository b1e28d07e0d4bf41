"""What a row is graded against: its reference, its right choice or its tests."""

import json
import re
from collections.abc import Mapping
from typing import Any

from areal_bus.config.schema import DataConfig
from areal_bus.data.backslashes import restored
from areal_bus.data.choice_columns import Choices, choices_of, may_hold_choices
from areal_bus.data.choices import (
    CHOICE_ANSWER_KEYS,
    fitting_ways,
    is_a_result_of_its_own,
    names_several,
    right_choice,
)
from areal_bus.data.code_tests import CodeTests, tests_of
from areal_bus.data.columns import ANSWER_KEYS, PROMPT_KEYS, lookup, plain_name, quoted, structured, value_of
from areal_bus.data.messages import as_messages
from areal_bus.data.own_scoring import gym_scoring
from areal_bus.data.questions import offered_columns
from areal_bus.data.readings import had_tests_at_first
from areal_bus.data.references import BadRow, references

_BRACKETED = re.compile(r"\(\d+(\.\d+)?\)")
_OPEN, _UNCLEAR = "a result of its own", "unclear"  # the votes of references that name no choice


def target_of(
    row: dict[str, Any], config: DataConfig, graders: frozenset[str], fits: Mapping[str, int]
) -> tuple[str | None, Any, CodeTests | None, Choices | None]:
    """The reference's column, the reference, the tests and the choices."""
    if gym_scoring(row) and graders <= {"auto"}:
        if config.answer_key not in (None, "answer"):
            raise BadRow("reasoning-gym's scorer has its own reference. Unset data.answer_key.")
        return "answer", row.get("answer"), None, None
    try:
        tests = tests_of(row, config.tests_key)
    except BadRow:
        if graders - {"math"}:
            raise
        tests = None  # a user's own reward may have its own kind of tests
    if tests and not (graders or config.tests_key or had_tests_at_first(row)) and value_of(row, *PROMPT_KEYS):
        tests = None  # a user's own reward keeps the prompt and the `answer` that such a row always had
    if "code" in graders and not tests:
        raise BadRow(
            f'no tests. The columns are {quoted(row)}; add "tests", with a list of assert statements, or '
            "name their column in data.tests_key."
        )
    if tests and "math" not in graders and not config.answer_key:
        return None, None, tests, None
    choices = None if tests else _choices(row, config)
    # A user's own reward is not given another `answer` because the row has choices.
    key, answer = _reference(row, config, choices if graders or not lookup(row, *ANSWER_KEYS)[0] else None)
    # A user's own reward may name the items of a list in any way.
    if choices and (graders or len(choices.columns) > 1):
        choices = None if _is_an_open_question(row, answer, choices, config, fits) else choices
    if tests and "math" in graders and (key is None or key.startswith("solution")):
        raise BadRow("it has tests and no answer. Set reward.function to code, or to auto for a mixture.")
    needs_answer = "math" in graders or ("auto" in graders and not tests)
    if key is None:
        if needs_answer or config.answer_key:
            prompt_key, _ = lookup(row, config.prompt_key or "", *PROMPT_KEYS)
            raise missing_column("answer", row, config.answer_key, taken=prompt_key)
    elif needs_answer and choices and answer not in (None, "") and not names_several(answer, choices):
        answer = right_choice(answer, key, choices, config.choice_answers, fits)
    elif needs_answer:
        _require_a_reference(answer, key)
    return key, answer, tests, choices


def choice_ways(row: dict[str, Any], config: DataConfig) -> list[str]:
    """The row's votes on how its file's references name a choice. Empty for a row with no choices."""
    try:
        choices = _choices(row, config)
    except BadRow:
        return []  # `target_of` reports it
    if not choices:
        return []
    answer = _reference(row, config, choices)[1]
    ways = fitting_ways(answer, choices)
    if "label" in ways:
        ways.pop("from_1", None)  # choices that are labelled 1 to 4 do not show how others are counted
    return list(ways) or [_OPEN if is_a_result_of_its_own(answer, choices) else _UNCLEAR]


def _is_an_open_question(
    row: dict[str, Any], answer: Any, choices: Choices, config: DataConfig, fits: Mapping[str, int]
) -> bool:
    """Whether to grade the reference as it stands, and leave out columns that only look like choices."""
    if fits.get(_OPEN, 0) > max((count for way, count in fits.items() if way != _OPEN), default=0):
        return "label" not in fitting_ways(answer, choices)  # a result may be among A to D by chance
    return is_a_result_of_its_own(answer, choices) and choices.are_in(_question_text(row, config))


def _question_text(row: dict[str, Any], config: DataConfig) -> str:
    given = value_of(row, *keys_to_try(config.prompt_key, PROMPT_KEYS))
    return "\n".join(message["content"] for message in as_messages(given) or [{"content": str(given)}])


def _choices(row: dict[str, Any], config: DataConfig) -> Choices | None:
    if not (any(map(may_hold_choices, row)) or isinstance(row.get("question"), dict)):
        return None
    taken = {plain_name(key) for key in (config.prompt_key, config.answer_key) if key}
    offered = offered_columns(row, config).items()
    return choices_of(
        {name: value for name, value in offered if not (may_hold_choices(name) and plain_name(name) in taken)}
    )


def _reference(row: dict[str, Any], config: DataConfig, choices: Choices | None) -> tuple[str | None, Any]:
    usual: tuple[str, ...] = ANSWER_KEYS
    if choices:
        worked = tuple(key for key in ANSWER_KEYS if key.startswith("solution"))
        usual = (*(key for key in ANSWER_KEYS if key not in worked), *CHOICE_ANSWER_KEYS, *worked)
    key, answer = lookup(row, *keys_to_try(config.answer_key, usual))
    if key is None and not config.answer_key and _is_an_instruction(row):
        key, answer = lookup(row, "output", "target")
    if isinstance(answer, str) and "\\" in answer and answer.startswith('["'):
        items = structured(answer)
        if restored(items) != items:
            answer = json.dumps(restored(items), ensure_ascii=False)
    return key, restored(structured(answer) if key and key.lower() == "solutions" else answer)


def _is_an_instruction(row: dict[str, Any]) -> bool:
    """Beside a "prompt", an "input" and an "output" are more often a program's example."""
    return bool(lookup(row, "instruction", "input")[0]) and not value_of(row, *PROMPT_KEYS)


def _require_a_reference(answer: Any, key: str) -> None:
    if isinstance(answer, list) and len(answer) > 1 and key.lower() != "solutions":
        raise BadRow(
            f'"{key}" is a list. Join its parts with commas, or call it "solutions" if any one is right.'
        )
    if isinstance(answer, str) and _BRACKETED.fullmatch(answer):
        raise BadRow(
            f'"{key}" is {answer}, which may mean a negative number. Write it with or without a minus.'
        )
    if isinstance(answer, str) and re.match(r'\[?\s*\{\s*"\w+"\s*:', answer):
        raise BadRow(
            f'"{key}" holds a JSON object, which is neither an answer nor tests of a known layout. Name its '
            "part in data.answer_key or data.tests_key, with dots, or use a reward of your own."
        )
    if not references(answer):
        raise BadRow(f'"{key}" must hold an answer, as text or a number.')


def keys_to_try(chosen: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (chosen,) if chosen else usual


def missing_column(what: str, row: dict[str, Any], chosen: str | None, taken: str | None) -> BadRow:
    lack = f'no column "{chosen}" for the {what}' if chosen else f"no {what}"
    others = [key for key in row if key != taken]
    way_out = f"set data.{what}_key={others[0] if len(others) == 1 else 'COLUMN'}" if others else "add one"
    if what == "answer" and any("assert" in str(row[key]) or "input" in str(row[key]) for key in others):
        way_out = "set data.tests_key or data.answer_key to the column with the tests or the answer"
    return BadRow(f"{lack}. The columns are {quoted(row)}; {way_out}.")
