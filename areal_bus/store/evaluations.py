"""An evaluation's answers on disk: a file for each step and set, laid out as a step's rollouts are.

A file is whole before its line is in eval.jsonl. One that has no line is left from a crash, and is ignored.
"""

import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgpack
import xxhash

from areal_bus.records import Fate, Group, JsonObject, Record
from areal_bus.store.files import sync
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows
from areal_bus.store.rollouts import read_packed, write_packed


class EvaluatedGroup(Record):
    lease: str
    row: int  # of its set
    discarded: Fate | None
    group: Group


class StoredEvaluation(NamedTuple):
    step: int
    set: str
    path: Path
    result: JsonObject  # its line in eval.jsonl


def evaluation_path(folder: RunFolder, step: int, name: str) -> Path:
    """A set's name may be any text, so the file has what is safe of it, and a hash to tell sets apart."""
    safe = "-".join(re.findall("[a-z0-9_]+", name.lower()))[:40] or "set"
    digest = xxhash.xxh3_64_hexdigest(name.encode(errors="surrogatepass"))
    return folder.evaluation(step) / f"{safe}-{digest}.msgpack"


def stored_evaluations(
    folder: RunFolder, results: Iterable[JsonObject] | None = None
) -> list[StoredEvaluation]:
    """The finished evaluations that have their answers, by step. `results` stands in for eval.jsonl."""
    found = [
        StoredEvaluation(line["step"], line["set"], evaluation_path(folder, line["step"], line["set"]), line)
        for line in (stored_rows(folder.evals, ("step", "set")) if results is None else results)
    ]
    return sorted((stored for stored in found if stored.path.exists()), key=lambda stored: stored.step)


def read_evaluation(path: Path) -> Iterator[EvaluatedGroup]:
    """In the order of their rows. The whole file is verified before the first is returned."""
    return read_packed(EvaluatedGroup, path)


def prune_evaluations(folder: RunFolder, name: str, latest: int) -> None:
    """Of one set's files, the first and the `latest` stay."""
    paths = (evaluation_path(folder, step, name) for step in folder.numbered("evaluations"))
    for path in [path for path in paths if path.is_file()][1:-latest]:
        path.unlink(missing_ok=True)
        with suppress(OSError):  # it still holds another set
            path.parent.rmdir()


class EvaluationWriter:
    """Blocking, and for one thread. It writes the set's file when it has been given the last group.

    Until then the groups lie in a file with no name, which ends with the process, as the evaluation does.
    """

    def __init__(self, folder: RunFolder, step: int, name: str, rows: int) -> None:
        self._folder, self._path, self._rows = folder, evaluation_path(folder, step, name), rows
        self._places: dict[int, tuple[int, int]] = {}  # the size and offset of each row's group
        self._spool = tempfile.TemporaryFile(dir=folder.path)  # noqa: SIM115
        self._close = weakref.finalize(self, self._spool.close)

    @property
    def is_complete(self) -> bool:
        return len(self._places) == self._rows

    def add(self, evaluated: EvaluatedGroup) -> None:
        body = msgpack.packb(evaluated.model_dump())
        self._places[evaluated.row] = len(body), self._spool.tell()
        self._spool.write(body)
        self._spool.flush()
        if self.is_complete:
            groups = ([os.pread(self._spool.fileno(), *self._places[row])] for row in sorted(self._places))
            write_packed(self._path, self._rows, groups)
            for parent in (self._path.parents[1], self._folder.path):  # they may have gained a folder
                sync(parent)
            self._close()
