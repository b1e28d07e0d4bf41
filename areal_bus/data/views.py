"""A row as a reward gets it, and as `areal-bus data` shows it."""

import json
from typing import Any

from areal_bus.data.choices import RIGHT_CHOICE, RightChoice
from areal_bus.data.layouts import Reading
from areal_bus.data.own_scoring import GYM
from areal_bus.data.references import references
from areal_bus.images import labelled


def columns_json(row: dict[str, Any], answer: Any) -> str:
    """What a reward gets: the row, with its reference under `answer` wherever that was found."""
    if isinstance(answer, RightChoice):
        row = row | {"answer": answer.given, RIGHT_CHOICE: answer.as_column()}
    elif answer is not None:
        row = row | {"answer": answer}
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="replace").decode()


def with_labels(shown: dict[str, Any]) -> dict[str, Any]:
    """With each image's marker as a label that can be read."""
    return dict(json.loads(labelled(json.dumps(shown, ensure_ascii=False, default=str))))


def as_shown(reading: Reading, is_built_in: bool) -> dict[str, Any]:
    prompt, answer, tests = reading.prompt, reading.answer, reading.tests
    shown: dict[str, Any] = {"prompt" if isinstance(prompt.content, str) else "messages": prompt.content}
    if prompt.tools:
        shown["tools"] = prompt.tools
    if prompt.replies:
        shown["replies"] = prompt.replies
    if reading.scored_by:
        shown[reading.scored_by] = reading.row[reading.scored_by]
    if tests:
        shown["tests"] = {name: value for name, value in tests._asdict().items() if value}
    elif isinstance(answer, RightChoice):
        choice = answer.as_column()
        shown |= {"answer": choice["label"]} | ({"also_right": choice["text"]} if choice["text"] else {})
    elif answer is not None:
        found = references(answer) if is_built_in and GYM not in shown else [answer]
        shown["answer"] = found[0] if len(found) == 1 else found
    return shown
