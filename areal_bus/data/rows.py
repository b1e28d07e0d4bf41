"""The rows of any data source, each with the place that an error should name."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from areal_bus import extensions
from areal_bus.config.paths import names_a_task_source
from areal_bus.config.schema import DataConfig
from areal_bus.data.files import files_of
from areal_bus.data.json_files import MAX_ROW_CHARACTERS, TOO_LONG, json_rows
from areal_bus.data.tables import table_rows
from areal_bus.errors import UserError
from areal_bus.store.text import open_bytes

MAX_ROW_DEPTH = 32
_UNREADABLE = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"(\xb5/\xfd": "zstd data",
}
# Values that JSON lacks, such as Parquet's dates and decimals, become text.
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode

# What a reader yields: "line" or "row", its number, the columns, and their JSON if the file has it.
RawRow = tuple[str, int, Any, str | None]


class Row(NamedTuple):
    origin: str
    number: int
    columns: dict[str, Any]
    as_json: str

    @property
    def place(self) -> str:
        return f"{self.origin} {self.number}"


def read_rows(sources: str | Sequence[str], config: DataConfig, held_out: bool = False) -> Iterator[Row]:
    for source in [sources] if isinstance(sources, str) else sources:
        for name in [source] if names_a_task_source(source) else map(str, files_of(source)):
            origin = None
            for unit, number, columns, text in _read(name, config, held_out):
                origin = origin or f"{name}, {unit}"
                text = text or _to_json(columns)
                row = Row(origin, number, columns, text)
                if not isinstance(columns, dict):
                    raise UserError(f"{row.place}: not an object. Each row must be one {{...}} of columns.")
                if len(text) > MAX_ROW_CHARACTERS:
                    raise UserError(f"{row.place}: {TOO_LONG}.")
                if text.count("[") + text.count("{") > MAX_ROW_DEPTH and _is_too_deep(columns):
                    raise UserError(f"{row.place}: nested too deeply. The limit is {MAX_ROW_DEPTH} levels.")
                yield row


def _read(name: str, config: DataConfig, held_out: bool) -> Iterator[RawRow]:
    if names_a_task_source(name):
        source, _, rest = name.partition(":")
        return _numbered(extensions.load("task source", source).rows(rest, held_out))
    path, start = Path(name), b""
    if path.is_file():
        with open_bytes(path) as file:
            start = file.read(4096)
    if start[:4] in _UNREADABLE:
        raise UserError(f"{path}: this is {_UNREADABLE[start[:4]]}. Save it as CSV, JSON Lines or Parquet.")
    if start[:4] == b"PAR1":
        return _numbered(_parquet_rows(path))
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    looks_like_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")[:1] in b"[{"
    if suffix in (".csv", ".tsv") or not (looks_like_json or "json" in suffix):
        return table_rows(path, config)
    return json_rows(path, one_document=suffix == ".json")


def _numbered(rows: Iterator[dict[str, Any]]) -> Iterator[RawRow]:
    return (("row", number, row, None) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # takes a while, and most runs do without it

    try:
        with open_bytes(path) as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: a damaged Parquet file ({str(error).splitlines()[0]})") from None


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    children = value.values() if isinstance(value, dict) else value
    return depth > MAX_ROW_DEPTH or any(
        _is_too_deep(child, depth + 1) for child in children if isinstance(child, dict | list)
    )
