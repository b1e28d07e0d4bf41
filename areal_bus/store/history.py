"""history.jsonl: a line for each finished step, from which a lost ledger can be built again."""

import json
from pathlib import Path
from typing import NamedTuple

import xxhash

from areal_bus.records import JsonObject
from areal_bus.store.data_record import TaskKey
from areal_bus.store.lines import stored_rows


class SettledGroup(NamedTuple):
    position: int
    attempt: int
    epoch: int | None
    row: TaskKey | None
    version: int | None
    fate: str


class StepRecord(NamedTuple):
    step: int
    groups: list[SettledGroup]
    metrics: JsonObject | None


def history_line(record: StepRecord) -> str:
    fields = record._asdict()
    return json.dumps(fields | {"checksum": _checksum(fields)}) + "\n"


def read_history(path: Path) -> dict[int, StepRecord]:
    """The lines that match their checksums."""
    records = {}
    for row in stored_rows(path):
        if row.pop("checksum", None) == _checksum(row):
            groups = [SettledGroup(*group) for group in row["groups"]]
            records[row["step"]] = StepRecord(row["step"], groups, row["metrics"])
    return records


def _checksum(fields: JsonObject) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
