"""Answers as a Parquet file. The columns are the same whatever the rows hold, so that files can be joined."""

import json
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from areal_bus.records import JsonObject

# Their keys differ between runs. They are JSON text, because `datasets` cannot load Parquet's maps.
_AS_JSON = "rewards", "figures", "logged"
_IDS, _LOGPROBS = pa.list_(pa.int32()), pa.list_(pa.float32())
_PATH = pa.struct({"ids": _IDS, "logprobs": _LOGPROBS, "versions": _IDS})
_TURN = pa.struct(
    dict.fromkeys(("number", "path"), pa.int64()) | dict.fromkeys(("origin", "speaker", "text"), pa.string())
)
SCHEMA = pa.schema(
    {
        "set": pa.string(),
        **dict.fromkeys(("row", "epoch", "step", "at_step"), pa.int64()),
        **dict.fromkeys(("fate", "lease", "source"), pa.string()),
        **dict.fromkeys(("reward", "score"), pa.float64()),
        **dict.fromkeys((*_AS_JSON, "reason", "error"), pa.string()),
        "truncated": pa.bool_(),
        **dict.fromkeys(("prompt", "response"), pa.string()),
        "turns": pa.list_(_TURN),
        **dict.fromkeys(("prompt_ids", "response_ids"), _IDS),
        "logprobs": _LOGPROBS,
        "versions": _IDS,
        "sequences": pa.list_(_PATH),
        "images": pa.list_(pa.string()),
    }
)
# The most of a row group, which is all that is in memory.
_ROWS, _TOKENS = 4096, 1 << 18


class ParquetRows:
    def __init__(self, file: BinaryIO) -> None:
        self._writer = pq.ParquetWriter(file, SCHEMA, compression="zstd")
        self._rows: list[JsonObject] = []
        self._tokens = 0

    def write(self, row: JsonObject) -> None:
        # A reward's text may hold half of a surrogate pair, which Parquet cannot. The bus does the same.
        texts = {name: text.encode(errors="replace") for name, text in row.items() if isinstance(text, str)}
        self._rows.append(row | texts | {name: json.dumps(row.get(name, {})) for name in _AS_JSON})
        self._tokens += sum(len(path["ids"]) for path in row["sequences"])
        if len(self._rows) >= _ROWS or self._tokens >= _TOKENS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        rows, self._rows, self._tokens = self._rows, [], 0
        if rows:
            self._writer.write_table(pa.Table.from_pylist(rows, SCHEMA))


def column_names(path: Path) -> list[str]:
    """Raises ValueError if it is not a Parquet file."""
    with path.open("rb") as file:
        return list(pq.read_schema(file).names)
