"""A row as `rollout.command` gets it: without what would give the answer away."""

import json
import re
from collections.abc import Iterator
from typing import Any

from areal_bus.config.command import SCRATCH_COLUMN
from areal_bus.config.schema import Config
from areal_bus.data.backslashes import restored
from areal_bus.data.choice_columns import may_hold_choices
from areal_bus.data.choices import CHOICE_ANSWER_KEYS, RIGHT_CHOICE
from areal_bus.data.code_tests import TEST_KEYS
from areal_bus.data.columns import ANSWER_KEYS, PROMPT_KEYS, lookup, plain_name, quoted, structured
from areal_bus.data.messages import as_messages
from areal_bus.data.own_scoring import GYM
from areal_bus.data.parts import TOOLS
from areal_bus.data.prompts import Messages, Prompt
from areal_bus.data.questions import template_columns
from areal_bus.data.targets import keys_to_try
from areal_bus.errors import UserError
from areal_bus.records import Task

_WORKED = (
    *("output", "response", "responses", "completion", "completions", "generation", "generations", "chosen"),
    *("reasoning", "reasoning_content", "cot", "cot_content", "equation", "annotated_formula", "support"),
    *("linear_formula", "exp", "reference", "labels", "patch", "test_patch", "challenge_test_list"),
    *("test_case_function", "fail_to_pass", "pass_to_pass", GYM),
)
_NAMES = {*map(plain_name, (*ANSWER_KEYS, *CHOICE_ANSWER_KEYS, *TEST_KEYS, RIGHT_CHOICE, *_WORKED))} - {
    "target"
}
_WORDS = re.compile(r"(answer|solution|rationale|explanation)s?|truth|gold|expected|correct|tests")
_WRONG_CHOICE = re.compile(r"(distractor|incorrectanswer)\d")  # which leave only the right one


def command_row(row: dict[str, Any], messages: Messages, config: Config) -> dict[str, Any]:
    """`row` is as a reward gets it, and `messages` is the task's prompt."""
    if SCRATCH_COLUMN in row:
        raise UserError(
            f'a row has the column "{SCRATCH_COLUMN}", which is the name under which a reward gets the '
            "scratch folder of rollout.command. Rename that column."
        )
    wanted = config.rollout.command_columns
    if wanted == "auto":
        row = _Filter(row, messages, config).shown(row, "")
    elif wanted != "all":
        row = {name: value for name, value in row.items() if plain_name(name) in map(plain_name, wanted)}
    return row | {"messages": messages}


def column_notes(task: Task, config: Config) -> Iterator[str]:
    """What the user should know of how this task reaches the command."""
    row, messages = json.loads(task.columns_json), Prompt.from_json(task.prompt_json).messages
    shown, wanted = command_row(row, messages, config), config.rollout.command_columns
    withheld = [name for name in _withheld_names(row, shown) if name != RIGHT_CHOICE]
    rest = f", and not {quoted(withheld)}. To change that, set rollout.command_columns" if withheld else ""
    yield f"of the first task, rollout.command gets {quoted(shown)}{rest}."
    if isinstance(wanted, list) and (missing := [name for name in wanted if not lookup(shown, name)[0]]):
        yield f"warning: rollout.command_columns names {quoted(missing)}, which the first task lacks."


def _withheld_names(row: dict[str, Any], shown: dict[str, Any]) -> Iterator[str]:
    """The columns, and fields within them, that `command_row` has left out."""
    for name, value in row.items():
        if name not in shown:
            yield name
        elif isinstance(whole := structured(value), dict) and isinstance(
            part := structured(shown[name]), dict
        ):
            yield from (f"{name}.{inner}" for inner in _withheld_names(whole, part))


class _Filter:
    """It goes by names, at any depth, because a row often holds its reference in several places."""

    def __init__(self, row: dict[str, Any], messages: Messages, config: Config) -> None:
        data = config.data
        self._answer, self._last_message = row.get("answer"), messages[-1]
        self._named = {lookup(row, key)[0] for key in (data.answer_key, data.tests_key) if key}
        prompt_key, _ = lookup(row, *keys_to_try(data.prompt_key, PROMPT_KEYS))
        self._in_the_prompt = template_columns(row, data) | {prompt_key}
        self._has_choices = any(map(may_hold_choices, row))
        self._has_tests = bool(data.tests_key or lookup(row, *TEST_KEYS)[0])

    def shown(self, value: Any, path: str) -> Any:
        if isinstance(value, list):
            return [self.shown(item, path) for item in value]
        if isinstance(value, dict):
            fields = [(name, f"{path}.{name}" if path else name, item) for name, item in value.items()]
            return {
                name: item if plain_name(name) in TOOLS or name == "tool_calls" else self.shown(item, inner)
                for name, inner, item in fields
                if not (self._is_withheld(name, inner, item) or self._is_a_finished_chat(item))
            }
        is_stored_as_text = path not in self._in_the_prompt and (inner := structured(value)) is not value
        if is_stored_as_text and (kept := self.shown(inner, path)) != inner:
            return json.dumps(kept, ensure_ascii=False, default=str)
        return value

    def _is_withheld(self, name: str, path: str, value: Any) -> bool:
        if path in self._named:
            return True
        if any(shown and f"{shown}.".startswith(f"{path}.") for shown in self._in_the_prompt):
            return False
        plain, parent = plain_name(name), path.removesuffix(name).rstrip(".").rpartition(".")[2]
        if may_hold_choices(name) or (plain == "label" and may_hold_choices(parent)):
            return bool(_WRONG_CHOICE.fullmatch(plain))
        if plain == "target":  # in a puzzle it is the goal
            return self._has_choices or restored(value) == self._answer
        if plain == "code":  # beside tests it is the solution
            return self._has_tests and path == name
        words = re.split(r"[\s_-]+|(?<=[a-z])(?=[A-Z\d])", name)
        is_a_file = bool(re.search(r"[./]", name))
        return plain in _NAMES or (not is_a_file and any(_WORDS.fullmatch(word.lower()) for word in words))

    def _is_a_finished_chat(self, value: Any) -> bool:
        """Unless its last message is the prompt's own prefill."""
        chat = as_messages(value)
        return bool(chat and chat[-1]["role"] == "assistant" and restored(chat[-1]) != self._last_message)
