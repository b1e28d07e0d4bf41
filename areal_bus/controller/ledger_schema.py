"""The ledger's tables, and how a ledger of an earlier format gets them."""

import sqlite3

import msgpack

from areal_bus.controller import row_checksum
from areal_bus.records import Group
from areal_bus.rewards.marks import LARGEST_REWARD
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.store.folder import RunFolder
from areal_bus.store.waiting import WaitingGroups

FORMAT = 2
# A new ledger goes through each format in turn, so that all ledgers have the same tables.
_FORMAT_1 = """
-- One row per admission. state is running, ready or a fate; step names the rollouts file that holds it.
CREATE TABLE groups (
    position INTEGER, attempt INTEGER, epoch INTEGER, row INTEGER,
    worker TEXT, version INTEGER, state TEXT, step INTEGER,
    PRIMARY KEY (position, attempt));
CREATE TABLE pending (position INTEGER, attempt INTEGER, body BLOB, PRIMARY KEY (position, attempt));
-- One row per released batch. Its version is committed once it has a checksum, which is empty if the
-- version's files are gone.
CREATE TABLE steps (step INTEGER PRIMARY KEY, metrics TEXT, checksum TEXT);
-- result is null while the evaluation is open.
CREATE TABLE evaluations (step INTEGER, name TEXT, result TEXT, PRIMARY KEY (step, name));
CREATE TABLE checkpoints (step INTEGER PRIMARY KEY);
-- One row per start of the trainer.
CREATE TABLE incarnations (number INTEGER PRIMARY KEY, ranks INTEGER, checkpoint INTEGER);
"""
_FORMAT_2 = f"""
-- Groups that no rollouts file holds yet, with their places in waiting/. One with no answers has none.
CREATE TABLE waiting (
    position INTEGER, attempt INTEGER, figures TEXT, file INTEGER, start INTEGER, size INTEGER, checksum TEXT,
    PRIMARY KEY (position, attempt));
-- The checksum of the step's rollouts file: null until that is written, and empty if it is not known.
ALTER TABLE steps ADD COLUMN batch TEXT;
UPDATE steps SET batch = '';
-- One row per checkpoint that is kept.
DELETE FROM checkpoints WHERE step < (SELECT MAX(step) FROM checkpoints);
ALTER TABLE checkpoints ADD COLUMN checksum TEXT;
ALTER TABLE checkpoints ADD COLUMN verified INTEGER;
UPDATE checkpoints SET verified = 1;
-- The text of the folder's small files, from which damaged ones are written again.
CREATE TABLE files (name TEXT PRIMARY KEY, text TEXT);
CREATE INDEX groups_by_step ON groups (step);
{row_checksum.TABLE}
"""
# A ledger of format 2 may lack these. It gets them empty, and keeps its format.
_LATER_TABLES = {
    # What each delivered group showed about its task.
    "outcomes": """(position INTEGER, attempt INTEGER, has_signal INTEGER, length REAL,
        PRIMARY KEY (position, attempt)) WITHOUT ROWID""",
}


def upgrade(db: sqlite3.Connection, found: int, folder: RunFolder) -> None:
    """In one transaction, so that a crash leaves the old format whole."""
    with db:
        db.executescript(f"BEGIN; {'' if found else _FORMAT_1} {_FORMAT_2}")
        _move_groups_out(db, folder)
        db.execute("DROP TABLE pending")
        db.execute(f"PRAGMA user_version = {FORMAT}")
        row_checksum.compute_checksum(db)
    if found:
        db.execute("VACUUM")  # the groups may have taken gigabytes


def add_later_tables(db: sqlite3.Connection) -> None:
    for name, columns in _LATER_TABLES.items():
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall():
            with db:
                db.execute("BEGIN")
                row_checksum.create_table(db, f"CREATE TABLE {name} {columns}")


def _move_groups_out(db: sqlite3.Connection, folder: RunFolder) -> None:
    waiting = WaitingGroups(folder)
    for position, attempt, body in db.execute("SELECT position, attempt, body FROM pending"):
        figures = GroupFigures.of(Group.model_validate(msgpack.unpackb(body)))
        if any(abs(reward) > LARGEST_REWARD for reward in figures.rewards):  # today that is a grading error
            this = "position = ? AND attempt = ? AND state = 'ready'"
            db.execute(f"UPDATE groups SET state = 'grading_failed' WHERE {this}", (position, attempt))
        row = position, attempt, figures.as_json(), *waiting.append(body)
        db.execute("INSERT INTO waiting VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    waiting.end_file()
