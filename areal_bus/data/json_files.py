"""Rows from JSON Lines, and from JSON documents of the usual shapes."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from areal_bus.errors import UserError
from areal_bus.store.text import open_text

MAX_ROW_CHARACTERS = 8 << 20
TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS} characters"
_PADDING = " \t\r\n\ufeff\x1a"  # joining files leaves byte-order marks in the middle
_COMMENTS = ("//", "#", "```")
# Comments, fences and trailing commas. Strings match first, so that nothing inside one is touched.
# A JSON5 parser would not do: it reads "\sqrt" as "sqrt", where a lone backslash must be refused.
_STRING_OR_EXTRA = re.compile(r'("(?:[^"\\\n]|\\.)*+")|(?://|#|```)[^\n]*|/\*.*?\*/|,(?=\s*[]}])', re.DOTALL)
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_decoder = json.JSONDecoder(strict=False)  # a raw tab inside a string is no reason to refuse a file


def json_rows(path: Path, one_document: bool) -> Iterator[tuple[str, int, Any, str | None]]:
    with open_text(path) as file:
        lines = iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")
        head, first = [], ""
        while not first and (line := next(lines, "")):
            head.append(line)
            if not line.lstrip(_PADDING).startswith(_COMMENTS):
                first = line.strip(_PADDING).removesuffix(",")
        if one_document or not (first.startswith("{") and first.endswith("}")):
            for number, row in enumerate(_document_rows("".join(head) + file.read(), path), 1):
                yield "row", number, row, None
            return
        for number, line in enumerate(chain(head, lines), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {number}: {TOO_LONG}.")
            text = line.strip(_PADDING).removesuffix(",")
            try:
                row, end = _decoder.raw_decode(text)
            except (ValueError, RecursionError):
                end = -1
            if end == len(text):
                yield "line", number, row, text
            else:
                yield from (("line", number, value, None) for value in _values(text, path, number))


def _values(text: str, path: Path, first_line: int = 1) -> list[Any]:
    """Every JSON value in the text, one after another."""
    try:
        try:
            return list(_decode_all(text))
        except json.JSONDecodeError:
            cleaned = _STRING_OR_EXTRA.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
            return list(_decode_all(cleaned))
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
    """The rows in {"data": [...]}, in pandas' layouts, or in a mapping of ids. Otherwise it is one row."""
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
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in values[0]):
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return values
    if len(values) > 1 and all(isinstance(cells, list) and len(cells) == len(values[0]) for cells in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]
