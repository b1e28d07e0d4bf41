"""data_reading.json in a run folder: how the run last read its training data."""

import operator

from pydantic import BaseModel, Field, ValidationError

from areal_bus.errors import UserError
from areal_bus.store.damage import repair_advice
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder

TaskKey = int | str  # how the ledger names a task: by its row, or in a mix as "SOURCE/ROW"


class OrderChange(BaseModel):
    """How a run goes on after rows have joined or left it. A task keeps the number that the run gave it."""

    rows: list[int | None]  # for each of the run's numbers, that row's number in the data, if it is there
    position: int  # the first that had not been given out
    epoch: int  # of that position
    rest: list[int]  # the tasks that this epoch still has to take
    unfinished: dict[int, tuple[int, int]]  # the epoch and task of earlier positions that may be tried again


class SourceRecord(BaseModel):
    fingerprint: str
    left_out: list[int]


class DataRecord(BaseModel):
    fingerprint: str
    first_reading: int = 1  # see data/readings.py
    reading: int = 1
    left_out: list[int] = []
    change: OrderChange | None = None
    # Each that the run's mix has ever had, because one that has left may come back.
    sources: dict[str, SourceRecord] = Field(default_factory=dict, exclude_if=operator.not_)
    # Whether the run has ever had `data.sampling: adaptive`. Its positions then no longer imply their tasks.
    was_adaptive: bool = Field(default=False, exclude_if=operator.not_)


def read_data_record(folder: RunFolder) -> DataRecord:
    if not folder.data_reading.exists():  # the first release wrote none
        return DataRecord(fingerprint=folder.info().data_fingerprint)
    try:
        return DataRecord.model_validate_json(folder.data_reading.read_bytes())
    except ValidationError:
        raise UserError(f"{folder.data_reading}: damaged. {repair_advice(folder.path)}") from None


def write_data_record(folder: RunFolder, record: DataRecord) -> None:
    write_atomically(folder.data_reading, record.model_dump_json() + "\n")


def task_key(source: str, row: int) -> TaskKey:
    return f"{source}/{row}" if source else row


def source_and_row(key: TaskKey) -> tuple[str, int]:
    source, _, row = str(key).rpartition("/")
    return source, int(row)
