"""What a report knows about a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from areal_bus.config.load import read_config
from areal_bus.config.render import shareable
from areal_bus.config.schema import Config
from areal_bus.events import Status
from areal_bus.observe.status import stored_status
from areal_bus.observe.text import duration
from areal_bus.records import JsonObject
from areal_bus.schedule.evaluation import first_comparable
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    config: Config
    status: Status
    metrics: list[JsonObject]
    evaluations: dict[str, list[JsonObject]]

    def headline(self) -> dict[str, str]:
        figures = {"State": self.status.state, "Steps": f"{len(self.metrics)} of {self.status.steps}"}
        if self.metrics:
            seconds, last = self.metrics[-1]["elapsed_s"], self.metrics[-5:]
            tokens = sum(row["response_tokens"] for row in self.metrics)
            figures |= {
                "Time": duration(seconds),
                "Tokens a second, with start-up": f"{tokens / seconds:,.0f}",
                "Reward, last 5 steps": f"{sum(row['reward_mean'] for row in last) / len(last):.3f}",
                "Greatest lag": str(max(row["staleness_max"] for row in self.metrics)),
            }
        for name, rows in self.evaluations.items():
            first = first_comparable(rows)
            before = "" if first is rows[-1] else f"{first['accuracy']:.3f} → "
            figures[f"Accuracy on {name}"] = f"{before}{rows[-1]['accuracy']:.3f}"
        return figures


def read_runs(folders: Sequence[RunFolder]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    paths = [folder.path.resolve().parts for folder in folders]
    depth = next(
        n for n in range(1, max(map(len, paths)) + 1) if len({path[-n:] for path in paths}) == len({*paths})
    )
    return [_read("/".join(path[-depth:]), folder) for path, folder in zip(paths, folders, strict=True)]


def settings(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """All of one run's, or those in which several differ."""
    columns = [shareable(run.config) for run in runs]
    rows = {name: [column[name] for column in columns] for name in columns[0] if name != "output"}
    return {name: row for name, row in rows.items() if len(runs) == 1 or any(each != row[0] for each in row)}


def _read(name: str, folder: RunFolder) -> Run:
    evaluations: dict[str, list[JsonObject]] = {}
    for row in stored_rows(folder.evals):
        if row["accuracy"] is not None:
            evaluations.setdefault(row["set"], []).append(row)
    status = stored_status(folder, may_be_live=True)
    return Run(name, folder, read_config(folder.config), status, stored_rows(folder.metrics), evaluations)
