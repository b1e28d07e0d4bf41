"""JSON Lines files that a run adds to while others read them."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from areal_bus.records import JsonObject


def append_rows(path: Path, rows: Iterable[JsonObject]) -> None:
    append_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_text(path: Path, text: str) -> None:
    with path.open("a") as file:
        file.write(text)


def stored_rows(path: Path, fields: Collection[str] = ()) -> list[JsonObject]:
    """A row that lacks one of `fields` is damaged, and is skipped."""
    return [row for row in Follower(path).read() if row.keys() >= {*fields}]


def activity_rows(path: Path) -> list[JsonObject]:
    return stored_rows(path, ("worker", "role", "elapsed_s", "seconds"))


class Follower:
    """Returns the complete lines added since the last read. A line damaged by a crash is skipped."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read(self) -> list[JsonObject]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        rows = []
        for line in lines:
            with suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict)]
