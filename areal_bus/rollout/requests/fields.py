"""Reading a request's JSON, with errors that name the field."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar, cast

import structlog
from pydantic_core import from_json

from areal_bus.rollout.calls import CallRefused

log = structlog.get_logger()
T = TypeVar("T")

MOST_DEPTH = 64  # templates walk schemas and arguments by recursion
MOST_ITEMS = 10_000  # in any one list of messages, parts, calls or tools
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_warned: set[str] = set()


def warn_once(message: str, most_warnings: float = math.inf) -> None:
    if message not in _warned and len(_warned) < most_warnings:
        _warned.add(message)
        log.warning(message)


def warn_of_override(name: str) -> None:
    warn_once(f"an agent's requests set {name}, which is not applied: the run decides how the model samples")


def parse_json(text: bytes | str, name: str) -> Any:
    """Unlike `json.loads`, it refuses NaN and lone surrogates, and cannot exhaust the stack."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise CallRefused(f"{name} is not valid JSON: {error}.") from None


def plain_json(value: Any, name: str) -> Any:
    """A copy of a Python value, as it would arrive over HTTP."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise CallRefused(f"{name} cannot be written as JSON: {error}.", name) from None
    return _checked(parse_json(text, name), name)


def _checked(value: T, name: str) -> T:
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        below: list[Any] = []
        for item in level:
            if type(item) is dict:
                below += item.values()
            elif type(item) is list:
                below += item
            elif type(item) is float and not math.isfinite(item):  # as 1e999 is read
                raise CallRefused(f"{name} holds a number that is too large.", name)
        if not (level := below):
            return value
    raise CallRefused(f"{name} is nested more than {MOST_DEPTH} levels deep.", name)


@dataclass(frozen=True)
class OtherFields:
    """What becomes of the fields of a request that its API does not read. Any not named here is refused."""

    harmless: Collection[str] = ()
    overridden: Collection[str] = ()  # accepted with a warning
    neutral: Mapping[str, object] = field(default_factory=dict)  # accepted only with this value


class Fields:
    """A JSON object. A field that is null counts as missing."""

    def __init__(self, values: object, path: str = "") -> None:
        if type(values) is not dict:
            raise CallRefused(f"{path or 'The request'} must be an object.", path or None)
        self.values: dict[str, Any] = values
        self.path = path
        self._read: set[str] = set()

    def raw(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.raw(key)
        if not (value is None or type(value) is kind or (kind is float and type(value) is int)):
            self.refuse(key, f"must be {_KINDS[kind]}")
        return cast("T | None", value)

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        return self.refuse(key, "is required") if value is None else value

    def one_of(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        value = self.get(key, str) or default or self.require(key, str)
        if value not in allowed:
            self.refuse(key, f'is "{value:.60}", but this endpoint supports only: {", ".join(allowed)}')
        return value

    def count(self, key: str, most: float = math.inf) -> int | None:
        value = self.get(key, int)
        if value is not None and not 1 <= value <= most:
            self.refuse(key, "must be at least 1" if value < 1 else f"must be at most {most}")
        return value

    def data(self, key: str) -> dict[str, Any] | None:
        """An object whose content is the client's own, such as a schema."""
        return _checked(self.get(key, dict), self._name(key))

    def json_data(self, key: str) -> dict[str, Any]:
        """As `data`, but it may be written as a string. Missing or blank, it is empty."""
        if type(text := self.raw(key)) is not str:
            return self.data(key) or {}
        value = parse_json(text.strip() or "{}", self._name(key))
        return _checked(Fields(value, self._name(key)).values, self._name(key))

    def child(self, key: str) -> "Fields":
        """Empty if it is missing."""
        return Fields(self.get(key, dict) or {}, self._name(key))

    def children(self, key: str) -> list["Fields"]:
        items, name = self.get(key, list) or [], self._name(key)
        if len(items) > MOST_ITEMS:
            self.refuse(key, f"has {len(items):,} items, and the limit is {MOST_ITEMS:,}")
        return [Fields(item, f"{name}[{index}]") for index, item in enumerate(items)]

    def text(self, key: str, part_types: Collection[str] = ("text",), between: str = "\n") -> str:
        """A string, or a list of parts that are all text."""
        value = self.raw(key)
        if value is None or type(value) is str:
            return value or ""
        if type(value) is not list:
            self.refuse(key, "must be a string or a list of parts")
        return between.join(
            part.require("refusal" if part.one_of("type", part_types) == "refusal" else "text", str)
            for part in self.children(key)
        )

    def check_the_rest(self, others: OtherFields) -> None:
        for key, value in self.values.items():
            if value is None or key in self._read or key in others.harmless:
                continue
            if key in others.overridden:
                warn_of_override(self._name(key))
            elif key not in others.neutral:
                self.refuse(key, "is not supported by this endpoint")
            elif value != others.neutral[key]:
                self.refuse(
                    key, f"is not supported by this endpoint, except as {json.dumps(others.neutral[key])}"
                )

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise CallRefused(f"{self._name(key)} {problem}.", self._name(key))

    def _name(self, key: str) -> str:
        return f"{self.path}.{key:.100}" if self.path else key[:100]
