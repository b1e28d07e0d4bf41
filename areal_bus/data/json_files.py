"""Rows from JSON Lines, and from JSON documents of the usual shapes."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from areal_bus.errors import UserError
from areal_bus.store.text import open_text

MAX_ROW_CHARACTERS = 8 << 20
_REMARKS = ("//", "#", "```")
# What people and chat models put around JSON. Strings come first, so that nothing inside one is touched.
_STRING_OR_EXTRA = re.compile(r'("(?:[^"\\\n]|\\.)*+")|(?://|#|```)[^\n]*|/\*.*?\*/|,(?=\s*[]}])', re.DOTALL)
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_decoder = json.JSONDecoder(strict=False)  # a raw tab inside a string is no reason to refuse a file


def json_rows(path: Path, one_document: bool) -> Iterator[tuple[str, int, Any, str | None]]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        head = []
        for line in lines:
            head.append(line)
            if _content(line):
                break
        first = _content(head[-1]) if head else ""
        if one_document or not (first.startswith("{") and first.endswith("}")):
            for number, row in enumerate(_document_rows("".join(head) + file.read(), path), 1):
                yield "row", number, row, None
            return
        for number, line in enumerate(chain(head, lines), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(
                    f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS} characters."
                )
            try:
                row, end = _decoder.raw_decode(line)
            except (ValueError, RecursionError):
                end = 0
            if end and end == len(line) - 1 and line[end] == "\n":
                yield "line", number, row, line[:end]
            else:
                for row in _values(content := _content(line), path, number):
                    yield "line", number, row, content if _is_just(content) else None


def _is_just(text: str) -> bool:
    """Whether it is one plain JSON value, so that a last line reads as it would with more after it."""
    try:
        return _decoder.raw_decode(text)[1] == len(text)
    except ValueError:
        return False


def _content(line: str) -> str:
    # Joining files leaves byte-order marks in the middle.
    line = line.strip(" \t\r\n\ufeff\x1a").removesuffix(",")
    return "" if line.startswith(_REMARKS) else line


def _values(text: str, path: Path, first_line: int = 1) -> list[Any]:
    """Every JSON value in the text, one after another."""
    try:
        try:
            return list(_decode_all(text))
        except json.JSONDecodeError:
            return list(
                _decode_all(_STRING_OR_EXTRA.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text))
            )
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path}, line {first_line}: nested too deeply, or holds a number with too many digits."
        ) from None


def _decode_all(text: str) -> Iterator[Any]:
    end = 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        value, end = _decoder.raw_decode(text, gap.end())
        yield value


def _document_rows(text: str, path: Path) -> list[Any]:
    values = _values(text, path)
    if len(values) == 1 and isinstance(values[0], dict):
        return _unwrapped(values[0], path)
    return [row for value in values for row in (value if isinstance(value, list) else [value])]


def _unwrapped(document: dict[str, Any], path: Path) -> list[Any]:
    """The rows in {"data": [...]}, in pandas' layouts, or in a mapping of ids. Or else it is one row."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(document["columns"], cells, strict=False)) for cells in document["data"]]
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]
    ]
    if len(tables) > 1:
        raise UserError(f"{path}: holds several lists of rows ({', '.join(tables)}). Save one to a file.")
    if tables and not {"prompt", "question", "problem"} & document.keys():
        return list(document[tables[0]])
    if values and all(isinstance(each, dict) for each in values):
        if all(key.isdigit() for key in values[0]):
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return values
    if len(values) > 1 and all(isinstance(each, list) and len(each) == len(values[0]) for each in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]
