"""A tracker's process. It sends the metrics and samples not yet sent, until its stdin closes."""

import html
import json
import os
import re
import select
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from areal_bus.config.load import read_config
from areal_bus.errors import describe
from areal_bus.observe.sample_tables import SampleRow, SampleTables, has_a_table
from areal_bus.observe.shared_settings import shared_settings
from areal_bus.records import JsonObject
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import Follower
from areal_bus.system.processes import die_with_parent

_POLL_S = 1.0


class TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        # `tensorboard.summary.Writer` writes only scalars.
        self._writer = EventFileWriter(str(folder.trackers / "tensorboard"))

    def log(self, step: int, scalars: dict[str, float]) -> None:
        from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR

        numbers = {name: np.float32(value) for name, value in scalars.items()}
        self._write(step, numbers, "scalars", DATA_CLASS_SCALAR)

    def log_table(self, step: int, name: str, rows: Sequence[SampleRow]) -> None:
        from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR

        header = [f"<p><strong>{column}</strong></p>" for column in SampleRow._fields]
        cells = [header, *([_as_html(cell) for cell in row] for row in rows)]
        self._write(step, {name: cells}, "text", DATA_CLASS_TENSOR)

    def _write(self, step: int, values: Mapping[str, object], plugin: str, data_class: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_tensor_proto

        event = Event(wall_time=time.time(), step=step)
        metadata = {"plugin_data": {"plugin_name": plugin}, "data_class": data_class}
        for tag, data in values.items():
            event.summary.value.add(tag=tag, tensor=make_tensor_proto(data), metadata=metadata)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _as_html(cell: object) -> str:
    """TensorBoard reads a cell as Markdown, which leaves alone a line that is one HTML block."""
    text = html.escape("" if cell is None else str(cell)).expandtabs(4)
    spaced = re.sub(r"(?m)^ +| {2,}", lambda spaces: "&nbsp;" * len(spaces[0]), text)
    return "<p>" + spaced.replace("\n", "<br>") + "</p>"


class WeightsAndBiases:
    def __init__(self, folder: RunFolder) -> None:
        import wandb

        config = read_config(folder.config)
        entity, _, project = (config.track.wandb or "").rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            name=folder.path.name,
            id=folder.info().id,
            resume="allow",
            dir=folder.trackers,
        )
        self._run.config.update(shared_settings(config), allow_val_change=True)
        # wandb's own step may only rise, but an evaluation can finish after later training steps.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def log_table(self, step: int, name: str, rows: Sequence[SampleRow]) -> None:
        from wandb import Table

        self._run.log({"step": step, name: Table(list(SampleRow._fields), [list(row) for row in rows])})

    def close(self) -> None:
        self._run.finish()


Tracker = TensorBoard | WeightsAndBiases
TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def scalars(row: JsonObject, prefix: str) -> Iterator[tuple[str, float]]:
    """Training's `reward/NAME` is a section already. An evaluation's needs the prefix, to be told from it."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{name}/")
        elif isinstance(value, int | float) and name != "step":
            yield (name if "/" in name and prefix == "train/" else prefix + name), value


def _as_a_file_name(name: str) -> str:
    """W&B makes a path of a table's name, and raises for one such as `a/../b`."""
    return re.sub(r"[^\w.-]|^\.", lambda found: f"%{ord(found[0]):02X}", name)


def _log_table(tracker: Tracker, samples: SampleTables, row: JsonObject) -> None:
    name = f"samples/eval/{_as_a_file_name(row['set'])}" if "set" in row else "samples/train"
    try:
        table = samples.table(row["step"], row.get("set"))
    except Exception as error:  # damage or a broken tokenizer, which would end every restart at this table
        print(f"no table for {name} at step {row['step']}: {describe(error)}", file=sys.stderr)
    else:
        if table:
            tracker.log_table(row["step"], name, table)


def _prefix(row: JsonObject) -> str:
    return f"eval/{row['set']}/" if "set" in row else "train/"


def copy_metrics(name: str, folder: RunFolder) -> None:
    """Tables are slow, so one is made only when every number so far has been sent."""
    folder.trackers.mkdir(exist_ok=True)
    tracker, bookmark = TRACKERS[name](folder), folder.bookmark(name)
    sent: dict[str, Any] = {}
    with suppress(FileNotFoundError, ValueError):  # then everything is sent
        sent = json.loads(bookmark.read_bytes())
    config = read_config(folder.config)
    destination, samples = getattr(config.track, name), SampleTables(folder, config.model)
    if sent.get("destination") != destination:
        sent = {"destination": destination}
    followers, is_last = (Follower(folder.metrics), Follower(folder.evals)), False
    tables: deque[JsonObject] = deque()  # the rows whose tables are still to be sent
    while tables or not is_last:
        is_last = bool(select.select([sys.stdin], [], [], 0 if tables else _POLL_S)[0])
        rows = [row for follower in followers for row in follower.read()]
        for row in rows:
            step, prefix = row["step"], _prefix(row)
            if step > sent.get(prefix, -1):
                tracker.log(step, dict(scalars(row, prefix)))
                sent[prefix] = step
            if has_a_table(step, row.get("set")) and step > sent.get(f"samples/{prefix}", -1):
                tables.append(row)
        if not rows and tables:
            row = tables.popleft()
            _log_table(tracker, samples, row)
            sent[f"samples/{_prefix(row)}"] = row["step"]
        elif not rows:
            continue
        write_atomically(bookmark, json.dumps(sent))
    tracker.close()


if __name__ == "__main__":
    die_with_parent()
    # Decoding needs no torch, which transformers would spend seconds and hundreds of megabytes to import.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that torch is missing
    copy_metrics(sys.argv[1], RunFolder(sys.argv[2]))
