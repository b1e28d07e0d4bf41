"""A tracker's process. It copies the run's metrics that have not been sent yet, until its stdin closes."""

import json
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from areal_bus.config.load import read_config
from areal_bus.config.render import shareable
from areal_bus.records import JsonObject
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import Follower
from areal_bus.system.processes import die_with_parent

_POLL_S = 1.0


class TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str(folder.trackers / "tensorboard"))

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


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
        self._run.config.update(shareable(config), allow_val_change=True)
        # wandb's own step may only rise, but an evaluation can finish after later training steps.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()


Tracker = TensorBoard | WeightsAndBiases
TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def scalars(row: JsonObject, prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{name}/")
        elif isinstance(value, int | float) and name != "step":
            yield (name if "/" in name else prefix + name), value


def copy_metrics(name: str, folder: RunFolder) -> None:
    folder.trackers.mkdir(exist_ok=True)
    tracker, bookmark = TRACKERS[name](folder), folder.bookmark(name)
    sent: dict[str, Any] = {}
    with suppress(FileNotFoundError, ValueError):  # then everything is sent
        sent = json.loads(bookmark.read_bytes())
    destination = getattr(read_config(folder.config).track, name)
    if sent.get("destination") != destination:
        sent = {"destination": destination}
    followers, is_last = (Follower(folder.metrics), Follower(folder.evals)), False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], _POLL_S)[0])
        rows = [row for follower in followers for row in follower.read()]
        for row in rows:
            prefix = f"eval/{row['set']}/" if "set" in row else "train/"
            if row["step"] > sent.get(prefix, -1):
                tracker.log(row["step"], dict(scalars(row, prefix)))
                sent[prefix] = row["step"]
        if rows:
            write_atomically(bookmark, json.dumps(sent))
    tracker.close()


if __name__ == "__main__":
    die_with_parent()
    copy_metrics(sys.argv[1], RunFolder(sys.argv[2]))
