"""What a report knows about a run."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from areal_bus.config.load import read_config
from areal_bus.errors import UserError
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.status import stored_status
from areal_bus.observe.vocabularies import find_vocabulary
from areal_bus.records import JsonObject
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows


class Run:
    def __init__(self, name: str, folder: RunFolder) -> None:
        self.name, self.folder = name, folder
        self.status = stored_status(folder, may_be_live=True)
        self.config = read_config(folder.config)
        self.is_supervised = self.config.algorithm.resolved.is_supervised
        self.info = folder.info()
        self.metrics = stored_rows(folder.metrics)
        self.evaluations: dict[str, list[JsonObject]] = {}
        # An evaluation's time is when its weights were published.
        published = {0: 0.0} | {row["step"]: row["elapsed_s"] for row in self.metrics}
        for row in sorted(stored_rows(folder.evals), key=lambda row: row["step"]):
            timed = row | {"elapsed_s": published.get(row["step"])}
            self.evaluations.setdefault(row["set"], []).append(timed)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return find_vocabulary(self.config.model, self.folder)

    def held_out(self, name: str, figure: str) -> dict[int, float]:
        """A figure by step, in those evaluations of one set that were measured as its last one was."""
        rows = [row for row in self.evaluations.get(name, []) if row.get(figure) is not None]
        return {row["step"]: row[figure] for row in rows if row["setup"] == rows[-1]["setup"]}


def read_runs(folders: Sequence[RunFolder]) -> list[Run]:
    """Read the runs, and name each by the shortest end of its path that no other has."""
    folders = _with_parents(list({folder.path.resolve(): folder for folder in folders}.values()))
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
