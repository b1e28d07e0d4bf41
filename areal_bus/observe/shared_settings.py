"""The settings that may leave the run folder, in a report or to a tracker."""

import re
from itertools import pairwise
from typing import Any

from areal_bus.config.render import shareable
from areal_bus.config.schema import Config

HIDDEN = "***"
_SECRET = r"(?:[\w-]*(?:(?:api|access)[_-]?key|secret|password|(?:hf|auth|access|api)[_-]?token)|-*token)"
_SECRET_NAME = re.compile(_SECRET, re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"(?<![\w-])({_SECRET}=)[^\s&]+", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def shared_settings(config: Config) -> dict[str, Any]:
    """Each by its dotted name. An agent's command or an address may hold a key, which is hidden."""
    return {name: _without_secrets(value) for name, value in shareable(config).items()}


def _without_secrets(value: Any, name: Any = None) -> Any:
    """`name` is the value's key in a mapping, or the word before it in a list."""
    if isinstance(value, dict):
        return {key: _without_secrets(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner, before) for before, inner in pairwise([None, *value])]
    if not isinstance(value, str):
        return value
    if isinstance(name, str) and _SECRET_NAME.fullmatch(name):
        return HIDDEN
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"{HIDDEN}@", value))
