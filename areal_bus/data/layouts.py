"""What a row means: its prompt, and its reference answer or its tests."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from areal_bus.config.schema import DataConfig
from areal_bus.data.backslashes import restored
from areal_bus.data.choices import RightChoice
from areal_bus.data.code_tests import (
    CODE_COLUMNS,
    CodeTests,
    code_prompt,
    statement_keys,
    tests_of,
)
from areal_bus.data.columns import (
    ANSWER_KEYS,
    OTHER_PROMPT_KEYS,
    PROMPT_KEYS,
    lookup,
)
from areal_bus.data.messages import as_messages
from areal_bus.data.own_scoring import ENVIRONMENT, ENVIRONMENT_PROMPT, GYM, GYM_INSTRUCTION, gym_scoring
from areal_bus.data.prompts import Prompt, build_prompt, split_prefill
from areal_bus.data.questions import (
    RESTORED,
    offered_columns,
    template_columns,
    whole_question,
)
from areal_bus.data.targets import keys_to_try, missing_column, target_of


class Reading(NamedTuple):
    prompt: Prompt
    answer: Any  # None if the row has none, and a `RightChoice` if the built-in reward grades a choice
    tests: CodeTests | None
    row: dict[str, Any]  # with its backslashes put back
    prompt_key: str
    columns: set[str]  # those that were read
    remarks: list[str]
    scored_by: str | None = None  # the column for reasoning-gym's scorer, or for an environment
    ungraded: bool = False  # it has only a prompt, for a teacher to score


def parse_row(
    row: dict[str, Any], config: DataConfig, graders: frozenset[str], fits: Mapping[str, int] | None = None
) -> Reading:
    """Raises BadRow if `graders` cannot grade it. `fits` is the file's count of `choice_ways`."""
    answer_key, answer, tests, choices = target_of(row, config, graders, fits or {})
    key, given = statement(row, config, tests)
    offered = {name: value for name, value in offered_columns(row, config).items() if name != answer_key}
    question = whole_question(given, key, offered, choices, config, is_code=bool(tests))
    mended = row if tests else restored(row)  # a test's input may hold any character
    instructed = code_prompt(question.messages[-1]["content"], tests) if tests and question.is_text else None
    is_gym = bool(gym_scoring(row)) and "auto" in graders
    if is_gym and question.is_text:
        instructed = f"{question.messages[-1]['content'].rstrip()}\n\n{GYM_INSTRUCTION}"
    prompt = build_prompt(question.messages, key, mended, config, instructed, question.tools)
    remarks = question.remarks
    if mended != row and RESTORED not in remarks:
        remarks.append(RESTORED)
    if isinstance(answer, RightChoice) and (remark := answer.remark()):
        remarks.append(remark)
    code_columns = (
        [lookup(row, name)[0] for name in (*CODE_COLUMNS, "prompt", config.tests_key or "")] if tests else []
    )
    names = filter(None, [*question.columns, *template_columns(row, config), answer_key, *code_columns])
    columns = {name if name in row else name.partition(".")[0] for name in names}
    reading = Reading(prompt, answer, tests, mended, key, columns, remarks)
    return reading._replace(columns=columns | {GYM}, scored_by=GYM) if is_gym else reading


def parse_played_row(row: dict[str, Any], config: DataConfig) -> Reading:
    """A row that an environment plays needs neither a reference nor a prompt."""
    if not lookup(row, *PROMPT_KEYS, *OTHER_PROMPT_KEYS)[0]:
        row = {"prompt": ENVIRONMENT_PROMPT} | row
    reading = parse_row(row, config, frozenset())
    return reading._replace(columns=reading.columns | {ENVIRONMENT}, scored_by=ENVIRONMENT)


def parse_bare_prompt(row: dict[str, Any], config: DataConfig) -> Reading | None:
    """None if the row has a reference or tests, even faulty ones."""
    if tests_of(row, config.tests_key):
        return None
    reading = parse_row(row, config, frozenset())
    return reading._replace(ungraded=True) if reading.answer is None else None


def find_target(
    row: dict[str, Any], config: DataConfig, graders: frozenset[str], fits: Mapping[str, int] | None = None
) -> tuple[Any, CodeTests | None]:
    """The reference (or None) and the tests, for a row that need not have a prompt."""
    _, answer, tests, _ = target_of(row, config, graders, fits or {})
    return answer, tests


def statement(row: dict[str, Any], config: DataConfig, tests: CodeTests | None) -> tuple[str, Any]:
    """The column that holds the question, and its value."""
    usual = keys_to_try(config.prompt_key, statement_keys(row) if tests else PROMPT_KEYS)
    key, given = lookup(row, *usual)
    if not given and not config.prompt_key:
        key, given = lookup(row, *usual, *OTHER_PROMPT_KEYS)
    if key is None:
        raise missing_column("prompt", row, config.prompt_key, taken=lookup(row, *ANSWER_KEYS)[0])
    if isinstance(given, dict) and "stem" in given:  # ARC as first published
        return key, given["stem"]
    if not (config.prompt_key or config.prefill) and (chat := as_messages(given)) and split_prefill(chat)[1]:
        # A finished chat, kept for supervised training, often stands beside the bare question.
        other_key, other = lookup({name: row[name] for name in row if name != key}, *usual)
        return (other_key, other) if other_key and other else (key, given)
    return key, given
