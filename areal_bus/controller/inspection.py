"""Checking that a run folder's parts are sound and agree with each other. Nothing here changes them."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self, get_args

from areal_bus.controller.ledger import HeldGroup, Ledger
from areal_bus.controller.row_checksum import matches_checksum
from areal_bus.errors import UserError
from areal_bus.store.checkpoints import verify_checkpoint
from areal_bus.store.damage import MISSING, Damaged
from areal_bus.store.evaluations import read_evaluation, stored_evaluations
from areal_bus.store.folder import Kind, RunFolder
from areal_bus.store.history import StepRecord, read_history
from areal_bus.store.kept_images import digests_in, digests_in_packed, verify_images
from areal_bus.store.lines import stored_rows
from areal_bus.store.rollouts import read_rollouts
from areal_bus.store.space import is_disk_full
from areal_bus.store.waiting import read_waiting
from areal_bus.weights.manifest import MANIFEST, verify_published


class Part(NamedTuple):
    """A checkpoint, a version, a batch, a waiting group, an evaluation's answers or the final model."""

    path: Path
    check: Callable[[bool], object]  # takes whether to read the contents, and raises Damaged
    is_needed: bool  # to go on with the run

    def damage(self, deep: bool = True) -> Damaged | None:
        try:
            if not self.path.exists():
                raise Damaged(self.path, MISSING)
            self.check(deep)
        except Damaged as damage:
            return damage
        except UserError:  # the folder's own format is known, so no later release wrote this
            return Damaged(self.path, "is damaged: its format is unknown")
        except OSError as error:
            if isinstance(error, PermissionError):
                raise UserError(f"{error.filename}: cannot read it: {error.strerror}.") from None
            return Damaged(self.path, f"cannot be read: {error.strerror}")
        return None


def wrong_kinds(folder: RunFolder) -> Iterator[Damaged]:
    """Each file that has become a folder, and the reverse. The run could not write over those."""
    files = [*folder.ledger_files, folder.run_info, folder.config, folder.data_reading, folder.status]
    files += folder.history, folder.metrics, folder.evals, folder.activity, folder.address
    folders = [folder.final, folder.logs, folder.trackers]
    for kind in get_args(Kind):
        folders.append(folder.path / kind)
        (files if kind in ("rollouts", "waiting") else folders).extend(folder.numbered(kind).values())
    yield from (Damaged(path, "is a folder, and should be a file") for path in files if path.is_dir())
    yield from (Damaged(path, "is a file, and should be a folder") for path in folders if path.is_file())


class _Reach(NamedTuple):
    """How far the folder's other files say that the run has come."""

    history: dict[int, StepRecord]
    step: int
    weights: int
    batch: int

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        history, rows = read_history(folder.history), stored_rows(folder.metrics)
        measured = len(rows) if rows and rows[-1].get("step") == len(rows) else 0
        step = max([measured, *history, *folder.numbered("checkpoints")])
        weights, batch = (max(folder.numbered(kind), default=0) for kind in ("weights", "rollouts"))
        return cls(history, step, weights, batch)


@contextmanager
def copy_of_the_ledger(folder: RunFolder) -> Iterator[Ledger]:
    """A verified copy in today's format. Merely opening the real one would change it."""
    for damage in wrong_kinds(folder):
        raise damage
    with tempfile.TemporaryDirectory(prefix="areal-bus-") as scratch, ExitStack() as stack:
        try:
            reach = _Reach.of(folder)  # first, because a live run's files would overtake the copy
            for path in folder.ledger_files:
                with suppress(FileNotFoundError):
                    shutil.copyfile(path, Path(scratch, path.name))
            ledger = stack.enter_context(closing(Ledger(RunFolder(scratch))))
            if ledger.value("PRAGMA integrity_check") != "ok" or not matches_checksum(ledger.db):
                raise Damaged(folder.ledger)
            ledger.db.execute("UPDATE checksum SET value = value")  # one bit in its header can forbid writing
            ledger.db.rollback()
            _require_nothing_newer(folder, ledger, reach)
        except UserError as error:
            raise UserError(str(error).replace(scratch, str(folder.path))) from None
        except (OSError, sqlite3.Error, ValueError, TypeError, MemoryError) as error:
            if is_disk_full(error, Path(scratch)):
                raise UserError(f"{tempfile.gettempdir()} is full. Free some space, or set TMPDIR.") from None
            if isinstance(error, PermissionError):
                raise UserError(f"{error.filename}: cannot read it: {error.strerror}.") from None
            if isinstance(error, OSError):
                raise Damaged(folder.ledger, f"cannot be read: {error.strerror}") from None
            raise Damaged(folder.ledger, "is damaged") from None
        yield ledger


def _require_nothing_newer(folder: RunFolder, ledger: Ledger, reach: _Reach) -> None:
    """A crash can leave one step's files that the ledger lacks. More means that it has lost rows."""
    released = ledger.value("SELECT COUNT(*) FROM steps")
    committed = ledger.value("SELECT COUNT(checksum) FROM steps")
    history, reached, weights, batch = reach
    if reached > committed or weights > min(committed + 1, released) or batch > released + 1:
        if not folder.ledger.exists():
            raise Damaged(folder.ledger, MISSING)
        lost = "" if folder.ledger_files[1].exists() or not committed else ", or its -wal file is lost"
        furthest = max(reached, weights, batch - 1)
        raise Damaged(
            folder.ledger,
            f"is damaged{lost}: it ends at step {committed}, but the folder has files of step {furthest}",
        )
    if any(history.get(record.step, record).groups != record.groups for record in ledger.step_records()):
        raise Damaged(folder.ledger, "belongs to another run")


class Parts:
    """What the folder should hold, according to a sound ledger."""

    def __init__(self, folder: RunFolder, ledger: Ledger) -> None:
        self._folder, self._ledger = folder, ledger
        self._history = history = ledger.history()
        self._batches: dict[int, str | None] = dict(ledger.db.execute("SELECT step, batch FROM steps"))
        self._checkpoints = ledger.checkpoint_checksums()
        self.committed, self.released = max(history.checksums, default=0), history.released

    def checkpoints(self) -> dict[int, Part]:
        return {step: self.checkpoint(step) for step in self._checkpoints}

    def checkpoint(self, step: int) -> Part:
        path = self._folder.checkpoint(step)
        check = partial(verify_checkpoint, path, self._checkpoints.get(step))
        return Part(path, check, step == self._history.checkpoint)

    def versions(self) -> dict[int, Part]:
        checksums, stored = self._history.checksums, self._folder.numbered("weights")
        # Generators take version 0 from the model's own folder.
        needed = {self.committed, *(step for step, _ in self._history.open_evaluations)} - {0}
        return {
            step: Part(
                self._folder.weights(step),
                partial(verify_published, self._folder.weights(step), checksums.get(step)),
                step in needed,
            )
            for step in sorted({*needed, *stored, *self._checkpoints})
            if step <= self.committed and (step in stored or checksums.get(step))
        }

    def batches(self) -> dict[int, Part]:
        stored, replayed_after = self._folder.numbered("rollouts"), self._history.checkpoint
        steps = [
            step
            for step, checksum in self._batches.items()
            if checksum is not None and (step in stored or step > replayed_after)
        ]
        steps += stored.keys() & {self.released + 1}  # it shows what was dropped since the last batch
        return {step: self._batch(step, replayed_after < step <= self.released) for step in steps}

    def _batch(self, step: int, is_needed: bool) -> Part:
        path, checksum = self._folder.rollouts(step), self._batches.get(step)

        def check(deep: bool) -> None:
            if deep:  # a checksum is verified before the first group. Without one, only reading shows damage
                rollouts = read_rollouts(path, checksum)
                next(rollouts, None) if checksum else sum(1 for _ in rollouts)
            if deep and is_needed:
                verify_images(self._folder, digests_in(path))

        return Part(path, check, is_needed)

    def waiting_groups(self) -> list[tuple[HeldGroup, Part]]:
        # Those of an older format have only just left the ledger, for the folder that its copy is in.
        folder = self._ledger.folder if self._ledger.found_format == 1 else self._folder

        def check(group: HeldGroup, deep: bool) -> None:
            if deep and group.place:
                verify_images(self._folder, digests_in_packed(read_waiting(folder, group.place)))

        return [
            (group, Part(folder.waiting(group.place.file), partial(check, group), True))
            for group in self._ledger.held_groups()
            if group.place
        ]

    def evaluations(self) -> list[Part]:
        """Newest first. A missing one is no damage: it was pruned, or an earlier release kept none."""

        def check(path: Path, deep: bool) -> None:
            if deep:
                next(read_evaluation(path), None)

        stored = stored_evaluations(self._folder, self._history.evaluations)
        return [Part(found.path, partial(check, found.path), is_needed=False) for found in reversed(stored)]

    def newest_first(self) -> list[Part]:
        numbered = [
            pair for kind in (self.checkpoints, self.versions, self.batches) for pair in kind().items()
        ]
        numbered.sort(key=lambda pair: -pair[0])
        return [part for _, part in (*self.waiting_groups(), *numbered)] + self.evaluations()


def final_model(folder: RunFolder) -> Part:
    def check(deep: bool) -> None:
        if (folder.final / MANIFEST).exists():  # the first release wrote none
            verify_published(folder.final, None, deep)

    return Part(folder.final, check, is_needed=False)
