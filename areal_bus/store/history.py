"""history.jsonl: a line for each finished step, from which a lost ledger can be built again."""

import json
from collections.abc import Sequence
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


class Outcome(NamedTuple):
    """What a group showed about its task."""

    has_signal: bool | None  # whether its rewards differ; None if it cannot tell
    length: float  # the mean of sampled tokens in an answer


class StepRecord(NamedTuple):
    step: int
    groups: list[SettledGroup]
    metrics: JsonObject | None
    outcomes: Sequence[Outcome | None] = ()  # of each group; empty if none has one


def history_line(record: StepRecord) -> str:
    fields = record._asdict()
    if not any(record.outcomes):
        del fields["outcomes"]  # as in the lines of earlier releases
    return json.dumps(fields | {"checksum": _checksum(fields)}) + "\n"


def read_history(path: Path) -> dict[int, StepRecord]:
    """The lines that match their checksums."""
    records = {}
    for row in stored_rows(path):
        if row.pop("checksum", None) == _checksum(row):
            groups = [SettledGroup(*group) for group in row["groups"]]
            outcomes = [outcome and Outcome(*outcome) for outcome in row.get("outcomes", ())]
            records[row["step"]] = StepRecord(row["step"], groups, row["metrics"], outcomes)
    return records


def _checksum(fields: JsonObject) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
