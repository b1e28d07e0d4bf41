"""The controller's lasting state, in SQLite. metrics.jsonl and eval.jsonl are copies of its rows."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgpack

from areal_bus.records import Fate, Group, JsonObject, Rollout
from areal_bus.schedule.buffer import Release, Slot
from areal_bus.schedule.history import History
from areal_bus.schedule.metrics import batch_metrics
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder, require_format
from areal_bus.store.lines import append_rows, stored_rows
from areal_bus.store.rollouts import write_rollouts

FORMAT = 1
_SCHEMA = f"""
BEGIN;
-- One row per admission. state is running, ready or a fate; step names the rollouts file that holds it.
CREATE TABLE groups (
    position INTEGER, attempt INTEGER, epoch INTEGER, row INTEGER,
    worker TEXT, version INTEGER, state TEXT, step INTEGER,
    PRIMARY KEY (position, attempt));
-- Groups that no rollouts file holds yet.
CREATE TABLE pending (position INTEGER, attempt INTEGER, body BLOB, PRIMARY KEY (position, attempt));
-- One row per released batch. Its version is committed once it has a checksum.
CREATE TABLE steps (step INTEGER PRIMARY KEY, metrics TEXT, checksum TEXT);
-- result is null while the evaluation is open.
CREATE TABLE evaluations (step INTEGER, name TEXT, result TEXT, PRIMARY KEY (step, name));
CREATE TABLE checkpoints (step INTEGER PRIMARY KEY);
-- One row per start of the trainer.
CREATE TABLE incarnations (number INTEGER PRIMARY KEY, ranks INTEGER, checkpoint INTEGER);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_PRAGMAS = (
    "page_size = 16384",  # a group is megabytes, and each page costs a system call
    "secure_delete = OFF",  # some builds would overwrite each trained group with zeros
    "locking_mode = EXCLUSIVE",  # so that WAL works without shared memory, which network file systems lack
    "journal_mode = WAL",
    "synchronous = FULL",
)
_RECENT_STEPS = 60
_THIS_GROUP = "position = ? AND attempt = ?"


class Ledger:
    """Blocking, and bound to the thread that opened it. Changes go inside `transact`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._after_commit: list[Callable[[], None]] = []
        self._db = sqlite3.connect(folder.ledger)
        for pragma in _PRAGMAS:
            self._db.execute(f"PRAGMA {pragma}")
        found = self._value("PRAGMA user_version")
        require_format(found, FORMAT, folder.ledger)
        if not found:
            self._db.executescript(_SCHEMA)
        latest = f"SELECT metrics FROM steps WHERE checksum NOT NULL ORDER BY step DESC LIMIT {_RECENT_STEPS}"
        newest_first = [json.loads(line) for (line,) in self._db.execute(latest)]
        # Replaced and never changed, so that any thread may read it.
        self.recent_metrics: list[JsonObject] = newest_first[::-1]

    def close(self) -> None:
        self._db.close()

    def transact(self, changes: Iterable[Callable[[], object]]) -> None:
        with self._db:
            for change in changes:
                change()
        while self._after_commit:
            self._after_commit.pop(0)()

    def history(self) -> History:
        query = self._db.execute
        lost = """SELECT position, attempt, version FROM groups AS this WHERE state = 'expired'
            AND NOT EXISTS (SELECT 1 FROM groups WHERE position = this.position AND attempt > this.attempt)"""
        ready = "SELECT position, attempt, version FROM groups WHERE state = 'ready'"
        running = "SELECT worker, position, attempt, version FROM groups WHERE state = 'running'"
        # Workers' timelines go on past the last step, and a later start must not overlap them.
        timed = self.recent_metrics[-1:] + stored_rows(self._folder.activity)
        return History(
            released=self._value("SELECT COUNT(*) FROM steps"),
            checksums=dict(query("SELECT step, checksum FROM steps WHERE checksum NOT NULL")),
            checkpoint=self._value("SELECT MAX(step) FROM checkpoints") or 0,
            incarnation=self._value("SELECT MAX(number) FROM incarnations") or 0,
            elapsed_s=max((row["elapsed_s"] for row in timed), default=0.0),
            next_position=self._value("SELECT MAX(position) + 1 FROM groups") or 0,
            ready=[Slot(*row) for row in query(ready)],
            running={Slot(*row): worker for worker, *row in query(running)},
            lost=[Slot(*row) for row in query(lost)],
            open_evaluations=list(query("SELECT step, name FROM evaluations WHERE result IS NULL")),
            finished_evaluations=set(query("SELECT step, name FROM evaluations WHERE result NOT NULL")),
        )

    def rebuild_files(self) -> None:
        for path, lines in (
            (self._folder.metrics, "SELECT metrics FROM steps WHERE checksum NOT NULL ORDER BY step"),
            (self._folder.evals, "SELECT result FROM evaluations WHERE result NOT NULL ORDER BY step, rowid"),
        ):
            write_atomically(path, "".join(f"{line}\n" for (line,) in self._db.execute(lines)))

    def lease(self, slot: Slot, epoch: int, row: int, worker: str) -> None:
        values = slot.position, slot.attempt, epoch, row, worker, slot.version
        self._db.execute("INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?, 'running', NULL)", values)

    def expire(self, slots: Iterable[Slot]) -> None:
        self._mark(slots, "expired")

    def deliver(self, slot: Slot, group: Group, discarded: Fate | None) -> None:
        self._mark([slot], discarded or "ready")
        self._hold(slot, group)

    def release(self, release: Release) -> None:
        """The batch reaches the disk before the transaction that says so."""
        self._mark(release.batch, "trained")
        self._mark(release.overdue, "overdue")
        for slot in release.overdue:
            self._hold(slot, Group())
        settled = self._settled()
        write_rollouts(self._folder.rollouts(release.step), settled.values())
        self._db.executemany(f"DELETE FROM pending WHERE {_THIS_GROUP}", settled)
        self._db.executemany(f"UPDATE groups SET step = {release.step} WHERE {_THIS_GROUP}", settled)
        metrics = {"step": release.step} | batch_metrics(release.step, list(settled.values()))
        self._db.execute("INSERT INTO steps VALUES (?, ?, NULL)", (release.step, json.dumps(metrics)))

    def show_discards(self, next_step: int) -> None:
        """Let `rollouts` list what was dropped since the last batch. A later release rewrites the file."""
        if settled := self._settled():
            write_rollouts(self._folder.rollouts(next_step), settled.values())

    def commit_version(self, step: int, checksum: str, elapsed_s: float, metrics: dict[str, Any]) -> None:
        known = self._value("SELECT metrics FROM steps WHERE step = ? AND checksum IS NULL", step)
        if known:
            row = {"step": step, "elapsed_s": round(elapsed_s, 3)} | json.loads(known) | metrics
            values = json.dumps(row), checksum, step
            self._db.execute("UPDATE steps SET metrics = ?, checksum = ? WHERE step = ?", values)
            self.recent_metrics = [*self.recent_metrics, row][-_RECENT_STEPS:]
            self.after_commit(partial(append_rows, self._folder.metrics, [row]))

    def open_evaluations(self, sets: Iterable[tuple[int, str]]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO evaluations VALUES (?, ?, NULL)", sets)

    def forget_open_evaluations(self) -> None:
        """One that a resumed run does not take up must not return later, when its weights are pruned."""
        self._db.execute("DELETE FROM evaluations WHERE result IS NULL")

    def finish_evaluation(self, result: dict[str, Any]) -> None:
        line = json.dumps(result)
        self._db.execute("REPLACE INTO evaluations VALUES (?, ?, ?)", (result["step"], result["set"], line))
        self.after_commit(partial(append_rows, self._folder.evals, [result]))

    def record_checkpoint(self, step: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO checkpoints VALUES (?)", (step,))

    def record_incarnation(self, number: int, ranks: int, checkpoint: int) -> None:
        self._db.execute("INSERT INTO incarnations VALUES (?, ?, ?)", (number, ranks, checkpoint))

    def after_commit(self, action: Callable[[], None]) -> None:
        self._after_commit.append(action)

    def _mark(self, slots: Iterable[Slot], state: str) -> None:
        rows = ((state, slot.version, slot.position, slot.attempt) for slot in slots)
        self._db.executemany(f"UPDATE groups SET state = ?, version = ? WHERE {_THIS_GROUP}", rows)

    def _hold(self, slot: Slot, group: Group) -> None:
        row = slot.position, slot.attempt, msgpack.packb(group.model_dump())
        self._db.execute("INSERT OR IGNORE INTO pending VALUES (?, ?, ?)", row)

    def _settled(self) -> dict[tuple[int, int], Rollout]:
        # CROSS JOIN makes SQLite walk the short table, not every group of the run.
        rows = self._db.execute(
            """SELECT position, attempt, epoch, row, state, body
            FROM pending CROSS JOIN groups USING (position, attempt) WHERE state != 'ready' ORDER BY 1, 2"""
        )
        return {
            (position, attempt): Rollout(
                lease=Slot(position, attempt, 0).lease,
                row=row,
                epoch=epoch,
                fate=state,
                group=Group.model_validate(msgpack.unpackb(body)),
            )
            for position, attempt, epoch, row, state, body in rows
        }

    def _value(self, query: str, *arguments: object) -> Any:
        row = self._db.execute(query, arguments).fetchone()
        return row[0] if row else None
