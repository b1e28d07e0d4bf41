"""The rows of a data source, each with the place that an error should name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from areal_bus.config.load import BUILTIN
from areal_bus.errors import UserError
from areal_bus.store.files import open_text
from areal_bus.tasks.word_problems import SIZES, word_problems

MAX_ROW_CHARACTERS = 8 << 20


def read_rows(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not source.startswith(BUILTIN):
        return _json_lines(Path(source))
    splits = {f"{BUILTIN}word_problems/{split}": split for split in SIZES}
    if source not in splits:
        raise UserError(f"{source}: no such built-in data. There are {' and '.join(splits)}.")
    return ((source, row) for row in word_problems(splits[source]))


def _json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{place}: longer than the limit of {MAX_ROW_CHARACTERS} characters.")
            # Joining files leaves byte-order marks in the middle.
            if line := line.lstrip("\ufeff").strip():
                yield place, _parse(line, place)


def _parse(line: str, place: str) -> dict[str, Any]:
    advice = "The file must be JSON Lines: one {...} object on each line."
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON ({error.msg}, column {error.colno}). {advice}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{place}: nested too deeply, or holds a number with too many digits.") from None
    if not isinstance(row, dict):
        raise UserError(f"{place}: not an object. {advice}")
    return row
