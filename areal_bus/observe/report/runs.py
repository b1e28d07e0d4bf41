"""What a report knows about a run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from areal_bus.config.load import read_config
from areal_bus.config.render import shareable
from areal_bus.errors import UserError
from areal_bus.observe.status import stored_status
from areal_bus.observe.text import duration
from areal_bus.records import JsonObject
from areal_bus.schedule.evaluation import first_comparable
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows


class Run:
    def __init__(self, name: str, folder: RunFolder) -> None:
        self.name, self.folder = name, folder
        self.status = stored_status(folder, may_be_live=True)
        self.config = read_config(folder.config)
        self.parent = folder.info().parent
        self.metrics = stored_rows(folder.metrics)
        self.evaluations: dict[str, list[JsonObject]] = {}
        for row in stored_rows(folder.evals):
            if row["accuracy"] is not None:
                self.evaluations.setdefault(row["set"], []).append(row)

    def headline(self) -> dict[str, str]:
        cells = {"State": self.status.state, "Steps": f"{len(self.metrics)} of {self.status.steps}"}
        if self.parent:
            cells["Branch of"] = f"{Path(self.parent.path).name}, from step {self.parent.step}"
        if self.metrics:
            seconds, last = self.metrics[-1]["elapsed_s"], self.metrics[-5:]
            tokens = sum(row["response_tokens"] for row in self.metrics)
            cells |= {
                "Time": duration(seconds),
                "Tokens a second, with start-up": f"{tokens / seconds:,.0f}",
                "Reward, last 5 steps": f"{sum(row['reward_mean'] for row in last) / len(last):.3f}",
                "Greatest lag": str(max(row["staleness_max"] for row in self.metrics)),
            }
        for name, rows in self.evaluations.items():
            first = first_comparable(rows)
            before = "" if first is rows[-1] else f"{first['accuracy']:.3f} → "
            cells[f"Accuracy on {name}"] = f"{before}{rows[-1]['accuracy']:.3f}"
        return cells


def read_runs(folders: Sequence[RunFolder]) -> list[Run]:
    """Read the runs, and name each by the shortest end of its path that no other has."""
    folders = _with_parents(folders)
    paths = [folder.path.resolve().parts for folder in folders]
    depth = next(
        n for n in range(1, max(map(len, paths)) + 1) if len({path[-n:] for path in paths}) == len({*paths})
    )
    return [Run("/".join(path[-depth:]), folder) for path, folder in zip(paths, folders, strict=True)]


def _with_parents(folders: Sequence[RunFolder]) -> list[RunFolder]:
    """A parent is looked for where it was, and beside its branch, in case they were moved together."""
    found = list(folders)
    for folder in folders:
        if parent := folder.info().parent:
            places = RunFolder(parent.path), RunFolder(folder.path.resolve().parent / Path(parent.path).name)
            shown = {other.path.resolve() for other in found}
            for place in places:
                with suppress(UserError):
                    if place.holds_a_run() and parent.id in (place.info().id, *place.info().former_ids):
                        found += [] if place.path.resolve() in shown else [place]
                        break
    return found


def settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The settings to show, as JSON for each run: all of a single run's, or those in which several differ."""
    columns, shown = [shareable(run.config) for run in runs], {}
    for name, first in columns[0].items():
        if name != "output" and (len(runs) == 1 or any(column[name] != first for column in columns)):
            shown[name] = [json.dumps(column[name], ensure_ascii=False) for column in columns]
    return shown
