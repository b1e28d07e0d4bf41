"""Finding rows that a model's chat template refuses, without loading its tokenizer."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from areal_bus.data.dataset import DataSet
from areal_bus.errors import UserError


class _Refusal(BaseException):
    """Not an Exception, so that it passes the handler for templates that we cannot render."""


def _refuse(reason: str) -> NoReturn:
    raise _Refusal(reason)


def require_accepted(tasks: DataSet, model: Path, arguments: dict[str, Any]) -> None:
    """Templates refuse orders of roles, so one task of each order is tried."""
    for task in map(tasks.__getitem__, tasks.first_of_each_shape.values()):
        try:
            with suppress(Exception):  # it may need more of transformers than this; the generator has that
                template = ImmutableSandboxedEnvironment().from_string(_template(model))
                messages = json.loads(task.prompt_json)
                template.render(
                    arguments, messages=messages, raise_exception=_refuse, bos_token="", eos_token=""
                )
        except _Refusal as refusal:
            raise UserError(
                f"{tasks.name}, task {task.row + 1}: the model's chat template refuses it: {refusal}"
            ) from None


def _template(model: Path) -> str:
    if (own_file := model / "chat_template.jinja").exists():
        return own_file.read_text()
    return str(json.loads((model / "tokenizer_config.json").read_text())["chat_template"])
