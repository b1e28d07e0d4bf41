"""The rows of any data source, each with the place that an error should name."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from areal_bus.config.schema import DataConfig
from areal_bus.errors import UserError
from areal_bus.store.text import open_bytes
from areal_bus.tasks.json_files import MAX_ROW_CHARACTERS, json_rows
from areal_bus.tasks.sources import BUILTIN, HUB, files_of
from areal_bus.tasks.tables import table_rows
from areal_bus.tasks.word_problems import SIZES, word_problems

MAX_ROW_DEPTH = 32
_UNREADABLE = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"(\xb5/\xfd": "zstd data",
}
# Values that JSON lacks, such as Parquet's dates and decimals, become text.
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode

# What a reader gives: the unit that it counts in, the number, the row, and its JSON if that is at hand.
Found = tuple[str, int, Any, str | None]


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
        for name in [source] if source.startswith((BUILTIN, HUB)) else map(str, files_of(source)):
            origin = None
            for unit, number, columns, text in _read(name, config, held_out):
                origin = origin or f"{name}, {unit}"
                if not isinstance(columns, dict):
                    raise UserError(
                        f"{origin} {number}: not an object. Each row must be one {{...}} of columns."
                    )
                text = text or _to_json(columns)
                row = Row(origin, number, columns, text)
                if len(text) > MAX_ROW_CHARACTERS or text.count("[") + text.count("{") > MAX_ROW_DEPTH:
                    _require_within_limits(row)
                yield row


def _read(name: str, config: DataConfig, held_out: bool) -> Iterator[Found]:
    if name.startswith(BUILTIN):
        splits = {f"{BUILTIN}word_problems/{split}": split for split in SIZES}
        if name not in splits:
            raise UserError(f"{name}: no such built-in data. There are {' and '.join(splits)}.")
        return _numbered(word_problems(splits[name]))
    if name.startswith(HUB):
        return _numbered(_hub_rows(name, held_out))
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


def _numbered(rows: Iterator[dict[str, Any]]) -> Iterator[Found]:
    return (("row", number, row, None) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # takes a while, and most runs do without it

    try:
        with open_bytes(path) as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: a damaged Parquet file ({str(error).splitlines()[0]})") from None


def _hub_rows(source: str, held_out: bool) -> Iterator[dict[str, Any]]:
    name, subset, split, *_ = [*source.removeprefix(HUB).split(":"), "", ""]
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name}: no such file. For a Hugging Face data set, install the [datasets] extra."
        ) from None
    try:
        splits = datasets.load_dataset(name, subset or None)
    except Exception as error:  # its errors, the hub's and the HTTP client's have no common base
        raise UserError(
            f"{name}: no such file, and Hugging Face did not provide it "
            f"({' '.join(str(error).split())[:300]}). The form is OWNER/NAME[:SUBSET[:SPLIT]]."
        ) from None
    usual = [*(("test", "validation") if held_out else ("train",)), *(splits if len(splits) == 1 else ())]
    chosen = split or next((each for each in usual if each in splits), "")
    if chosen not in splits:
        raise UserError(f"{name}: name one of its splits ({', '.join(splits)}), as in {name}:{subset}:SPLIT.")
    for batch in splits[chosen].with_format("arrow").iter(1024):
        yield from batch.to_pylist()


def _require_within_limits(row: Row) -> None:
    if len(row.as_json) > MAX_ROW_CHARACTERS:
        raise UserError(f"{row.place}: longer than the limit of {MAX_ROW_CHARACTERS} characters.")
    level: list[Any] = [row.columns]
    for _ in range(MAX_ROW_DEPTH):
        inner = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise UserError(f"{row.place}: nested too deeply. The limit is {MAX_ROW_DEPTH} levels.")
