"""Reading a request's JSON, with errors that name the field."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn, TypeVar, cast

from pydantic_core import from_json

from areal_bus.rollout.calls import CallRefused
from areal_bus.rollout.chat_images import is_a_marker
from areal_bus.rollout.notices import warn_once

T = TypeVar("T")

MOST_DEPTH = 64  # templates walk schemas and arguments by recursion
# More than these would hold up the event loop or the tokenizer, and so every other episode.
MOST_VALUES = 100_000  # of JSON in one request
MOST_ITEMS = 4096  # in any one list of messages or parts
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def warn_of_override(name: str) -> None:
    warn_once(f"requests set {name}, which is not applied: the run decides how the model samples")


def joined(texts: Sequence[str], between: str) -> str:
    """Nothing goes beside an image, since the chat template decides what stands there."""
    runs = groupby(texts, is_a_marker)
    return "".join(("" if are_images else between).join(run) for are_images, run in runs)


class JsonReader:
    """For one request. Its limit also counts JSON within strings, such as a call's arguments."""

    def __init__(self) -> None:
        self._values = 0

    def parse(self, text: bytes, name: str) -> Any:
        """Unlike `json.loads`, it refuses NaN and lone surrogates, and cannot exhaust the stack."""
        self._values += _count_values(text)
        if self._values > MOST_VALUES:
            raise CallRefused(f"The request holds more than the limit of {MOST_VALUES:,} JSON values.")
        try:
            return from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise CallRefused(f"{name} is not valid JSON: {error}.") from None


def _count_values(text: bytes) -> int:
    """Without parsing, which may take seconds. Each value follows a bracket or a comma outside a string."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MOST_VALUES:  # a key has two, as has a string
        return MOST_VALUES + 1
    structure = b"".join(unescaped.split(b'"')[::2])
    return sum(map(structure.count, (b"[", b"{", b",")))


def plain_json(value: Any, name: str, reader: JsonReader) -> Any:
    """A copy of a Python value, as it would arrive over HTTP."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise CallRefused(f"{name} cannot be written as JSON: {error}.", name) from None
    return _checked(reader.parse(text, name), name)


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

    def __init__(self, values: object, path: str = "", reader: JsonReader | None = None) -> None:
        if type(values) is not dict:
            raise CallRefused(f"{path or 'The request'} must be an object.", path or None)
        self.values: dict[str, Any] = values
        self.path = path
        self._reader = reader or JsonReader()
        self._read: set[str] = set()

    @classmethod
    def of_a_request(cls, body: bytes) -> "Fields":
        reader = JsonReader()
        return cls(reader.parse(body, "The request"), reader=reader)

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
        value = self._reader.parse(text.strip().encode() or b"{}", self._name(key))
        return _checked(Fields(value, self._name(key)).values, self._name(key))

    def child(self, key: str) -> "Fields":
        """Empty if it is missing."""
        return Fields(self.get(key, dict) or {}, self._name(key), self._reader)

    def children(self, key: str, most: int = MOST_ITEMS) -> list["Fields"]:
        items, name = self.get(key, list) or [], self._name(key)
        if len(items) > most:
            self.refuse(key, f"has {len(items):,} items, and the limit is {most:,}")
        return [Fields(item, f"{name}[{index}]", self._reader) for index, item in enumerate(items)]

    def text(self, key: str, part_types: Collection[str] = ("text",), between: str = "\n") -> str:
        """A string, or a list of parts that are all text. By now an image is text too."""
        value = self.raw(key)
        if value is None or type(value) is str:
            return value or ""
        if type(value) is not list:
            self.refuse(key, "must be a string or a list of parts")
        texts = [
            part.require("refusal" if part.one_of("type", part_types) == "refusal" else "text", str)
            for part in self.children(key)
        ]
        return joined(texts, between)

    def check_the_rest(self, others: OtherFields) -> None:
        for key, value in self.values.items():
            if value is None or key in self._read or key in others.harmless:
                continue
            if key in others.overridden:
                warn_of_override(self._name(key))
            elif key not in others.neutral:
                self.refuse(key, "is not supported by this endpoint, so the agent must leave it out")
            elif value != others.neutral[key]:
                self.refuse(
                    key, f"is not supported by this endpoint, except as {json.dumps(others.neutral[key])}"
                )

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise CallRefused(f"{self._name(key)} {problem}.", self._name(key))

    def _name(self, key: str) -> str:
        return f"{self.path}.{key:.100}" if self.path else key[:100]
