"""The controller's lasting state, in SQLite. The run folder's small files are copies of its rows."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from areal_bus.controller.ledger_schema import FORMAT, add_later_tables, upgrade
from areal_bus.controller.row_checksum import RowChecksum
from areal_bus.errors import Fatal, UserError
from areal_bus.records import Fate, Group, JsonObject
from areal_bus.schedule.buffer import Release, Slot
from areal_bus.schedule.history import History
from areal_bus.schedule.metrics import GroupFigures, batch_metrics
from areal_bus.store.data_record import TaskKey
from areal_bus.store.files import digest, write_atomically
from areal_bus.store.flock import has_record_locks
from areal_bus.store.folder import RunFolder, require_format
from areal_bus.store.history import Outcome, SettledGroup, StepRecord, history_line
from areal_bus.store.lines import activity_rows, append_rows, append_text
from areal_bus.store.waiting import Place
from areal_bus.weights.manifest import MANIFEST

_left_open: list[sqlite3.Connection] = []  # see `close`
_PRAGMAS = (
    "locking_mode = EXCLUSIVE",  # so that WAL works without shared memory, which network file systems lack
    "journal_mode = WAL",
    "synchronous = FULL",
)
_RECENT_STEPS = 60
_THIS_GROUP = "position = ? AND attempt = ?"
_NO_ANSWERS = GroupFigures.of(Group())


class HeldGroup(NamedTuple):
    """A group that no rollouts file holds yet."""

    slot: Slot
    epoch: int
    row: TaskKey
    state: Any  # "ready" or a fate
    step: int | None  # whose rollouts file it is on its way to
    place: Place | None

    @property
    def is_dropped(self) -> bool:
        return self.state not in ("ready", "trained")


class Ledger:
    """Blocking, and bound to the thread that opened it. Changes go inside `transact`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._after_commit: list[Callable[[], None]] = []
        # Where the file system has no locks, the run's own lock has to do.
        options = "" if has_record_locks(folder.path) else "?vfs=unix-none"
        self.db = sqlite3.connect(folder.ledger.absolute().as_uri() + options, uri=True)
        try:
            for pragma in _PRAGMAS:
                self.db.execute(f"PRAGMA {pragma}")
            self.found_format: int = self.value("PRAGMA user_version")  # 0 for a new ledger
            require_format(self.found_format, FORMAT, folder.ledger)
            if self.found_format < FORMAT:
                upgrade(self.db, self.found_format, folder)
            add_later_tables(self.db)
        except BaseException as error:
            self.db.close()
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise UserError(
                    f"{folder.ledger} is open in another process, such as a frozen controller. End that."
                ) from None
            raise
        self._checksum = RowChecksum(self.db)
        latest = "SELECT metrics FROM steps WHERE checksum NOT NULL AND metrics NOT NULL ORDER BY step DESC"
        newest_first = [json.loads(line) for (line,) in self.db.execute(f"{latest} LIMIT {_RECENT_STEPS}")]
        # Replaced and never changed, so that any thread may read it.
        self.recent_metrics: list[JsonObject] = newest_first[::-1]

    def close(self) -> None:
        """Closing writes to the ledger and deletes its log, which may be another controller's by now."""
        try:
            self.folder.lock.require_ours()
        except Fatal:
            _left_open.append(self.db)  # until the process exits
            raise
        self.db.close()

    def transact(self, changes: Iterable[Callable[[], object]]) -> None:
        self.folder.lock.require_ours()
        with self.db:
            self._checksum.begin()
            for change in changes:
                change()
            self._checksum.store()
        while self._after_commit:
            self._after_commit.pop(0)()

    def history(self) -> History:
        query = self.db.execute
        lost = """SELECT position, attempt, version FROM groups AS this WHERE state = 'expired'
            AND NOT EXISTS (SELECT 1 FROM groups WHERE position = this.position AND attempt > this.attempt)"""
        ready = "SELECT position, attempt, version FROM groups WHERE state = 'ready'"
        running = "SELECT worker, position, attempt, version FROM groups WHERE state = 'running'"
        results = "SELECT result FROM evaluations WHERE result NOT NULL ORDER BY step, rowid"
        # Workers' timelines go on past the last step, and a later start must not overlap them.
        timed = self.recent_metrics[-1:] + activity_rows(self.folder.activity)
        return History(
            released=self.value("SELECT COUNT(*) FROM steps"),
            checksums=dict(query("SELECT step, checksum FROM steps WHERE checksum NOT NULL")),
            checkpoints=list(self.checkpoint_checksums()),
            unverified=dict(query("SELECT step, checksum FROM checkpoints WHERE NOT verified")),
            incarnation=self.value("SELECT MAX(number) FROM incarnations") or 0,
            elapsed_s=max((row["elapsed_s"] for row in timed), default=0.0),
            next_position=self.value("SELECT MAX(position) + 1 FROM groups") or 0,
            ready=[Slot(*row) for row in query(ready)],
            running={Slot(*row): worker for worker, *row in query(running)},
            lost=[Slot(*row) for row in query(lost)],
            open_evaluations=list(query("SELECT step, name FROM evaluations WHERE result IS NULL")),
            evaluations=[json.loads(result) for (result,) in query(results)],
        )

    # The files that are copies.

    def copies(self) -> dict[str, str]:
        """By file name, the text that each should have."""
        folder, query = self.folder, self.db.execute
        metrics = "SELECT metrics FROM steps WHERE checksum NOT NULL AND metrics NOT NULL ORDER BY step"
        results = "SELECT result FROM evaluations WHERE result NOT NULL ORDER BY step, rowid"
        return dict(query("SELECT name, text FROM files")) | {
            folder.metrics.name: "".join(f"{line}\n" for (line,) in query(metrics)),
            folder.evals.name: "".join(f"{line}\n" for (line,) in query(results)),
            folder.history.name: "".join(map(history_line, self.step_records())),
        }

    def step_records(self, first: int = 1) -> Iterator[StepRecord]:
        steps = "SELECT step, metrics FROM steps WHERE checksum NOT NULL AND step >= ? ORDER BY step"
        groups = """SELECT position, attempt, epoch, row, version, state, has_signal, length
            FROM groups LEFT JOIN outcomes USING (position, attempt) WHERE step = ? ORDER BY 1, 2"""
        for step, metrics in self.db.execute(steps, (first,)):
            rows = self.db.execute(groups, (step,)).fetchall()
            settled = [SettledGroup(*row[:-2]) for row in rows]
            outcomes = [None if length is None else Outcome(signal, length) for *_, signal, length in rows]
            yield StepRecord(step, settled, metrics and json.loads(metrics), outcomes)

    def rebuild_files(self) -> None:
        copies = self.copies()
        for path in (self.folder.metrics, self.folder.evals, self.folder.history):
            write_atomically(path, copies[path.name])

    def write_file(self, path: Path, text: str) -> None:
        self.db.execute("REPLACE INTO files VALUES (?, ?)", (path.name, text))
        self.after_commit(partial(write_atomically, path, text))

    def remember_files(self) -> None:
        """Take copies of those that say what the run is."""
        for path in filter(Path.exists, (self.folder.run_info, self.folder.config, self.folder.data_reading)):
            self.db.execute("REPLACE INTO files VALUES (?, ?)", (path.name, path.read_bytes().decode()))

    # Groups and batches.

    def lease(self, slot: Slot, epoch: int, row: TaskKey, worker: str) -> None:
        values = slot.position, slot.attempt, epoch, row, worker, slot.version
        self.db.execute("REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?, 'running', NULL)", values)

    def admit_early(self, slot: Slot, epoch: int, row: TaskKey) -> None:
        """It counts as expired until it starts, so that a later controller gives it out."""
        values = slot.position, slot.attempt, epoch, row, slot.version
        self.db.execute("INSERT OR IGNORE INTO groups VALUES (?, ?, ?, ?, '', ?, 'expired', NULL)", values)

    def expire(self, slots: Iterable[Slot]) -> None:
        self._mark(slots, "expired")

    def deliver(
        self,
        slot: Slot,
        discarded: Fate | None,
        figures: GroupFigures | None = None,
        place: Place | None = None,
    ) -> None:
        self._mark([slot], discarded or "ready")
        row = (
            slot.position,
            slot.attempt,
            (figures or _NO_ANSWERS).as_json(),
            *(place or [None] * len(Place._fields)),
        )
        self.db.execute("INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def record_outcome(self, slot: Slot, outcome: Outcome) -> TaskKey:
        """Returns the group's task."""
        group = slot.position, slot.attempt
        self.db.execute("REPLACE INTO outcomes VALUES (?, ?, ?, ?)", (*group, *outcome))
        key: TaskKey = self.value(f"SELECT row FROM groups WHERE {_THIS_GROUP}", *group)
        return key

    def forget_answers(self, groups: Iterable[HeldGroup]) -> None:
        """Their tasks are given out again. A dropped one keeps its fate, because another took its place."""
        nowhere = "file = NULL, start = NULL, size = NULL, checksum = NULL"
        for group in groups:
            key = group.slot.position, group.slot.attempt
            if group.is_dropped:
                self.db.execute(f"UPDATE waiting SET {nowhere} WHERE {_THIS_GROUP}", key)
            else:
                self.expire([group.slot])
                self.db.execute(f"DELETE FROM waiting WHERE {_THIS_GROUP}", key)

    def release(self, release: Release, more_metrics: JsonObject | None = None) -> list[HeldGroup]:
        """Returns the groups for the step's rollouts file. They stay in waiting/ until `record_batch`."""
        self._mark(release.batch, "trained")
        for slot in release.overdue:
            self.deliver(slot, "overdue")
        settled = self.discarded_or_trained()
        keys = [(group.slot.position, group.slot.attempt) for group in settled]
        self.db.executemany(f"UPDATE groups SET step = {release.step} WHERE {_THIS_GROUP}", keys)
        figures = [
            (
                group.state,
                GroupFigures.from_json(self.value(f"SELECT figures FROM waiting WHERE {_THIS_GROUP}", *key)),
            )
            for group, key in zip(settled, keys, strict=True)
        ]
        metrics = {"step": release.step} | batch_metrics(release.step, figures) | (more_metrics or {})
        self.db.execute("INSERT INTO steps VALUES (?, ?, NULL, NULL)", (release.step, json.dumps(metrics)))
        return settled

    def record_batch(self, step: int, checksum: str) -> None:
        self.db.execute("UPDATE steps SET batch = ? WHERE step = ?", (checksum, step))
        written = "SELECT position, attempt FROM groups WHERE step = ?"
        self.db.execute(f"DELETE FROM waiting WHERE (position, attempt) IN ({written})", (step,))

    def held_groups(self, condition: str = "1") -> list[HeldGroup]:
        # CROSS JOIN makes SQLite walk the short table, not every group of the run.
        rows = self.db.execute(
            f"""SELECT position, attempt, version, epoch, row, state, step, file, start, size, checksum
            FROM waiting CROSS JOIN groups USING (position, attempt) WHERE {condition} ORDER BY 1, 2"""
        )
        return [
            HeldGroup(
                Slot(position, attempt, version), epoch, row, state, step, Place(*place) if place[0] else None
            )
            for position, attempt, version, epoch, row, state, step, *place in rows
        ]

    def discarded_or_trained(self) -> list[HeldGroup]:
        """Those that the next rollouts file will hold."""
        return self.held_groups("state != 'ready' AND step IS NULL")

    def oldest_waiting_file(self) -> int | None:
        file: int | None = self.value("SELECT MIN(file) FROM waiting")
        return file

    # Versions, evaluations and checkpoints.

    def commit_version(
        self, step: int, checksum: str, elapsed_s: float, metrics: dict[str, Any]
    ) -> JsonObject | None:
        """Returns the step's metrics, unless it was committed before."""
        if not (known := self.value("SELECT metrics FROM steps WHERE step = ? AND checksum IS NULL", step)):
            return None
        row: JsonObject = {"step": step, "elapsed_s": round(elapsed_s, 3)} | json.loads(known) | metrics
        values = json.dumps(row), checksum, step
        self.db.execute("UPDATE steps SET metrics = ?, checksum = ? WHERE step = ?", values)
        self.recent_metrics = [*self.recent_metrics, row][-_RECENT_STEPS:]
        line = history_line(next(self.step_records(first=step)))
        self.after_commit(partial(append_text, self.folder.history, line))
        self.after_commit(partial(append_rows, self.folder.metrics, [row]))
        return row

    def replace_version(self, step: int, checksum: str) -> None:
        self.db.execute(
            "UPDATE steps SET checksum = ? WHERE step = ? AND checksum NOT NULL", (checksum, step)
        )

    def adopt_restored_version(self) -> None:
        """In case a controller died between moving its files into place and recording that."""
        for (step,) in self.db.execute("SELECT step FROM steps WHERE checksum = ''").fetchall():
            if (manifest := self.folder.weights(step) / MANIFEST).exists():
                self.replace_version(step, digest(manifest))

    def open_evaluations(self, sets: Iterable[tuple[int, str]]) -> None:
        self.db.executemany("INSERT OR IGNORE INTO evaluations VALUES (?, ?, NULL)", sets)

    def forget_open_evaluations(self) -> None:
        """One that a resumed run does not take up must not return later, when its weights are pruned."""
        self.db.execute("DELETE FROM evaluations WHERE result IS NULL")

    def finish_evaluation(self, result: dict[str, Any]) -> None:
        line = json.dumps(result)
        self.db.execute("REPLACE INTO evaluations VALUES (?, ?, ?)", (result["step"], result["set"], line))
        self.after_commit(partial(append_rows, self.folder.evals, [result]))

    def record_checkpoint(self, step: int, checksum: str | None, verified: bool = False) -> None:
        self.db.execute("REPLACE INTO checkpoints VALUES (?, ?, ?)", (step, checksum, verified))

    def checkpoint_checksums(self) -> dict[int, str | None]:
        return dict(self.db.execute("SELECT step, checksum FROM checkpoints ORDER BY step"))

    def forget_checkpoints(self, steps: Iterable[int]) -> None:
        self.db.executemany("DELETE FROM checkpoints WHERE step = ?", ((step,) for step in steps))

    def record_incarnation(self, number: int, ranks: int, checkpoint: int) -> None:
        self.db.execute("INSERT INTO incarnations VALUES (?, ?, ?)", (number, ranks, checkpoint))

    def after_commit(self, action: Callable[[], None]) -> None:
        self._after_commit.append(action)

    def value(self, query: str, *arguments: object) -> Any:
        row = self.db.execute(query, arguments).fetchone()
        return row[0] if row else None

    def _mark(self, slots: Iterable[Slot], state: str) -> None:
        rows = ((state, slot.version, slot.position, slot.attempt) for slot in slots)
        self.db.executemany(f"UPDATE groups SET state = ?, version = ? WHERE {_THIS_GROUP}", rows)
