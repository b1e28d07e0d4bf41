"""The rows of any data source, each with the place that an error should name."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from areal_bus import extensions
from areal_bus.config.paths import names_a_task_source
from areal_bus.config.schema import DataConfig
from areal_bus.data.files import files_of
from areal_bus.data.json_files import MAX_ROW_CHARACTERS, TOO_LONG, RawRow, json_rows
from areal_bus.data.messages import dialogue_row, is_dialogue
from areal_bus.data.readings import READING
from areal_bus.data.references import BadRow
from areal_bus.data.remarks import Remarks
from areal_bus.data.tables import table_rows
from areal_bus.errors import UserError
from areal_bus.store.text import open_bytes

log = structlog.get_logger()
MAX_ROW_DEPTH = 32
_BAD_IMAGE = "a row with a bad image"  # in place of its text, which may hold the image
_BATCH_BYTES = 16 << 20
_UNREADABLE = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"(\xb5/\xfd": "zstd data",
}
# Values that JSON lacks, such as Parquet's dates and decimals, become text.
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Row(NamedTuple):
    origin: str
    number: int
    columns: dict[str, Any]
    as_json: str  # of a row with a fault, the text that could not be read
    fault: str | None = None
    has_images: bool = False

    @property
    def place(self) -> str:
        return f"{self.origin} {self.number}"


def refusal(fault: str) -> UserError:
    """The error for a bad row, which also tells how to skip it."""
    if "data.bad_rows" in fault:
        return UserError(fault)
    return UserError(f"{fault.removesuffix('.')}. To leave such rows out, set data.bad_rows=skip.")


def read_rows(sources: str | Sequence[str], config: DataConfig, held_out: bool = False) -> Iterator[Row]:
    """The rows that can be read. Any others are refused or left out, as `data.bad_rows` says."""
    remarks = Remarks()
    for row in all_rows(sources, config, held_out, remarks):
        if not row.fault:
            yield row
        elif config.bad_rows == "skip":
            remarks.add(f"left out: {row.fault}", row.place)
        else:
            raise refusal(f"{row.place}: {row.fault}")
    for line in remarks.lines():
        log.warning(line)


def all_rows(
    sources: str | Sequence[str],
    config: DataConfig,
    held_out: bool,
    remarks: Remarks,
    reading: int = READING,
    workflow: str = "",
    without_images: Callable[[dict[str, Any], Path], dict[str, Any]] | None = None,
) -> Iterator[Row]:
    """Also those with a fault. With an earlier `reading`, the rows are those that an old release found."""
    for source in [sources] if isinstance(sources, str) else sources:
        for name in [source] if names_a_task_source(source) else map(str, files_of(source, remarks)):
            origin, folder = None, Path() if names_a_task_source(name) else Path(name).parent
            for unit, number, columns, text in _read(name, config, held_out, remarks, reading, workflow):
                origin = origin or f"{name}, {unit}"
                if is_dialogue(columns):
                    columns, text = dialogue_row(columns), None
                given = columns
                may_have_images = not text or "mage" in text or "MAGE" in text or config.image_key
                if may_have_images and without_images and type(columns) is dict:
                    columns = _or_its_fault(without_images, columns, folder)
                    text = text if columns is given else None if type(columns) is dict else _BAD_IMAGE
                text = text or _to_json(columns)
                fault = _fault(columns, text)
                yield Row(origin, number, {} if fault else columns, text, fault, columns is not given)


def _or_its_fault(change: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any] | BadRow:
    try:
        return change(*arguments)
    except BadRow as fault:
        return fault


def _fault(columns: Any, text: str) -> str | None:
    if not isinstance(columns, dict):
        is_unread = isinstance(columns, BadRow)
        return str(columns) if is_unread else "not an object. Each row must be one {...} of columns."
    if len(text) > MAX_ROW_CHARACTERS:
        return f"{TOO_LONG}."
    if text.count("[") + text.count("{") > MAX_ROW_DEPTH and _is_too_deep(columns):
        return f"nested too deeply. The limit is {MAX_ROW_DEPTH} levels."
    return None


def _read(
    name: str, config: DataConfig, held_out: bool, remarks: Remarks, reading: int, workflow: str
) -> Iterator[RawRow]:
    if names_a_task_source(name):
        source, _, rest = name.partition(":")
        rows = extensions.load("task source", source).rows
        return _numbered(rows(rest, held_out, workflow) if source == "workflow" else rows(rest, held_out))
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
        return table_rows(path, config, remarks, reading)
    return json_rows(path, suffix == ".json", remarks, reading)


def _numbered(rows: Iterator[dict[str, Any]]) -> Iterator[RawRow]:
    return (("row", number, row, None) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # takes a while, and most runs do without it

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            for batch in table.iter_batches(min(_BATCH_BYTES // (row_bytes + 1) + 1, 1024)):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: a damaged Parquet file ({str(error).splitlines()[0]})") from None


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    children = value.values() if isinstance(value, dict) else value
    return depth > MAX_ROW_DEPTH or any(
        _is_too_deep(child, depth + 1) for child in children if isinstance(child, dict | list)
    )
