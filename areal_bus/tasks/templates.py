"""Finding rows that a model's chat template refuses, without loading its tokenizer."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from areal_bus.errors import UserError
from areal_bus.records import Task


class _Refusal(BaseException):
    """Not an Exception, so that it passes the handler for templates that we cannot render."""


def _refuse(reason: str) -> NoReturn:
    raise _Refusal(reason)


def require_accepted(tasks: Sequence[Task], source: str, model: Path) -> None:
    """Templates refuse orders of roles, so one task of each order is tried."""
    examples: dict[tuple[str, ...], Task] = {}
    for task in tasks:
        examples.setdefault(tuple(message["role"] for message in json.loads(task.messages_json)), task)
    for task in examples.values():
        try:
            with suppress(Exception):  # it may need more of transformers than this; the generator has that
                template = ImmutableSandboxedEnvironment().from_string(_template(model))
                messages = json.loads(task.messages_json)
                template.render(messages=messages, raise_exception=_refuse, bos_token="", eos_token="")
        except _Refusal as refusal:
            raise UserError(
                f"{source}, task {task.row + 1}: the model's chat template refuses it: {refusal}"
            ) from None


def _template(model: Path) -> str:
    if (own_file := model / "chat_template.jinja").exists():
        return own_file.read_text()
    return str(json.loads((model / "tokenizer_config.json").read_text())["chat_template"])
