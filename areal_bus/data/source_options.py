"""The options in the name of a source, as in `reasoning_gym:chain_sum:size=500,max_terms=3`."""

import json
import re
from typing import Any

import yaml

from areal_bus.errors import UserError

_BETWEEN_OPTIONS = re.compile(r",\s*(?=\w+=)")  # and not a comma within a list


def name_and_options(source: str, text: str) -> tuple[str, dict[str, Any]]:
    """`text` is what follows "SOURCE:". Each value is read as YAML."""
    name, _, listed = text.partition(":")
    options: dict[str, Any] = {}
    for option in _BETWEEN_OPTIONS.split(listed) if listed else ():
        key, equals, value = option.partition("=")
        if not (key.isidentifier() and equals):
            raise UserError(f"{source}:{text}: write options as in {source}:{name}:size=500,seed=1.")
        if key in options:
            raise UserError(f"{source}:{text}: {key} is given twice.")
        try:
            options[key] = _value(value)
        except (yaml.YAMLError, ValueError):
            raise UserError(f"{source}:{text}: the value of {key} is not valid YAML.") from None
    for key, least in (("size", 1), ("seed", 0), ("skip", 0)):
        if key in options and not (type(options[key]) is int and options[key] >= least):
            raise UserError(f"{source}:{text}: {key} must be a whole number, and at least {least}.")
    return name, options


def _value(text: str) -> Any:
    try:
        return json.loads(text)  # to YAML, 1e-3 is text
    except ValueError:
        return json.loads(json.dumps(yaml.safe_load(text), default=str))  # a date stays text
