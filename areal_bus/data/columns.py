"""Finding a row's columns by their usual names, however those are spelled."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

PROMPT_KEYS = ("messages", "prompt", "question", "problem", "query")
ANSWER_KEYS = (
    "answer",
    "ground_truth",
    "reward_model.ground_truth",
    "label",
    "final_answer",
    "solution",
    "solutions",
)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.strip("\ufeff").lower())


@lru_cache(maxsize=4096)
def _present(keys: tuple[str, ...], wanted: tuple[str, ...]) -> list[tuple[str, str]]:
    """For each wanted name that the row has: its key there, and any further path within that column."""
    spellings = {plain_name(key): key for key in keys}
    found = []
    for name in wanted:
        head, _, rest = name.partition(".")
        if name in keys or plain_name(name) in spellings:
            found.append((name if name in keys else spellings[plain_name(name)], ""))
        elif rest and plain_name(head) in spellings:
            found.append((spellings[plain_name(head)], rest))
    return found


def lookup(row: dict[str, Any], *names: str) -> tuple[str | None, Any]:
    """The first of these columns that is not blank, or else the first that is there at all."""
    blank: tuple[str | None, Any] = None, None
    for key, path in _present(tuple(row), names):
        value = row[key]
        if path:
            inner = structured(value)
            inner_key, value = lookup(inner, path) if isinstance(inner, dict) else (None, None)
            if inner_key is None:
                continue
            key = f"{key}.{inner_key}"
        if value not in (None, "", []):
            return key, value
        blank = blank if blank[0] else (key, value)
    return blank


def value_of(row: dict[str, Any], *names: str) -> Any:
    return lookup(row, *names)[1]


def structured(value: Any) -> Any:
    """A list or mapping that was stored as text, as JSON or by pandas. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"
