"""From rows to tasks."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

from areal_bus.config.schema import DataConfig
from areal_bus.errors import UserError
from areal_bus.records import Task
from areal_bus.rewards.reference import final_answer
from areal_bus.tasks.rows import read_rows

_PROMPT_KEYS = ("messages", "prompt", "question", "problem")
_ANSWER_KEYS = ("answer", "ground_truth", "label", "solution")


class DataSet(NamedTuple):
    tasks: list[Task]
    fingerprint: str  # of the rows as given, so that it outlasts changes in how they are understood


def read_data_set(source: str, config: DataConfig, *, needs_answers: bool) -> DataSet:
    tasks, hasher = [], xxhash.xxh3_128()
    for index, (place, row) in enumerate(read_rows(source)):
        tasks.append(_task(index, place, row, config, needs_answers))
        hasher.update(json.dumps(row, sort_keys=True).encode())
    if not tasks:
        raise UserError(f"{source}: has no rows.")
    return DataSet(tasks, hasher.hexdigest())


def _task(index: int, place: str, row: dict[str, Any], config: DataConfig, needs_answer: bool) -> Task:
    prompt_key = _find(row, config.prompt_key, _PROMPT_KEYS)
    if prompt_key is None:
        raise _missing(place, "prompt", row, config.prompt_key, taken=_find(row, None, _ANSWER_KEYS))
    answer_key = _find(row, config.answer_key, _ANSWER_KEYS)
    if answer_key is None and (needs_answer or config.answer_key):
        raise _missing(place, "answer", row, config.answer_key, taken=prompt_key)
    columns = row if answer_key is None else row | {"answer": row[answer_key]}
    if needs_answer and not final_answer(columns["answer"]):
        raise UserError(f'{place}: "{answer_key}" must hold an answer, as text or a number.')
    messages = _messages(row[prompt_key], f'{place}: "{prompt_key}"')
    return Task(row=index, messages_json=json.dumps(messages), columns_json=json.dumps(columns))


def _find(row: dict[str, Any], chosen: str | None, usual: Sequence[str]) -> str | None:
    if chosen in row:
        return chosen
    spellings = {key.strip().lower(): key for key in row}
    return next((spellings[key] for key in ([chosen.lower()] if chosen else usual) if key in spellings), None)


def _missing(place: str, what: str, row: dict[str, Any], chosen: str | None, taken: str | None) -> UserError:
    lack = f'no column "{chosen}" for the {what}' if chosen else f"no {what}"
    columns = ", ".join(f'"{key}"' for key in row) or "none"
    others = [key for key in row if key != taken]
    way_out = f"set data.{what}_key={others[0] if len(others) == 1 else 'COLUMN'}" if others else "add one"
    return UserError(f"{place}: {lack}. The columns are {columns}; {way_out}.")


def _messages(prompt: Any, place: str) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        raise UserError(f'{place} must be text, or a list of messages with a "role" and a "content".')
    text = "".join(message["content"] for message in messages)
    if not text.strip():
        raise UserError(f"{place} is empty.")
    if messages[-1]["role"] == "assistant":
        raise UserError(
            f"{place} ends with the assistant's message, which would give the answer away. Remove it."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place} holds half of a surrogate pair, which is not a character.") from None
    return messages
