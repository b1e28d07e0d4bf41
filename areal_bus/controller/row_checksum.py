"""One checksum over all the rows of an SQLite database, which SQLite itself does not keep.

It is the sum of the rows' hashes, so a change costs only the rows that it touches.
"""

import sqlite3

import xxhash

TABLE = "CREATE TABLE checksum (value TEXT); INSERT INTO checksum VALUES ('0');"
_MODULUS = 1 << 128


class RowChecksum:
    """Follows this connection's changes, through triggers that are not stored in the file."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._change = db, 0
        db.create_function("count_row", -1, self._count)
        db.execute("PRAGMA recursive_triggers = ON")  # or the rows that REPLACE deletes would not count
        for table in _tables(db):
            columns = [column for _, column, *_ in db.execute(f"PRAGMA table_info({table})")]
            add, take = (
                f"SELECT count_row({sign}, '{table}', {', '.join(f'{row}.{name}' for name in columns)});"
                for sign, row in ((1, "NEW"), (-1, "OLD"))
            )
            for change, body in (("INSERT", add), ("DELETE", take), ("UPDATE", take + add)):
                db.execute(f"CREATE TEMP TRIGGER {table}_{change} AFTER {change} ON {table} BEGIN {body} END")

    def begin(self) -> None:
        self._change = 0

    def store(self) -> None:
        """Call it last in each transaction."""
        if self._change:
            _store(self._db, _stored(self._db) + self._change)

    def _count(self, sign: int, *row: object) -> None:
        self._change += sign * _hash(row)


def compute_checksum(db: sqlite3.Connection) -> None:
    _store(db, _of_all_rows(db))


def matches_checksum(db: sqlite3.Connection) -> bool:
    return _stored(db) == _of_all_rows(db) % _MODULUS


def create_table(db: sqlite3.Connection, statement: str) -> None:
    """Only the new table is added to the checksum, so earlier damage still shows."""
    before = _of_the_schema(db)
    db.execute(statement)
    _store(db, _stored(db) + _of_the_schema(db) - before)


def _of_the_schema(db: sqlite3.Connection) -> int:
    return sum(map(_hash, db.execute("SELECT type, name, tbl_name, sql FROM sqlite_master")))


def _of_all_rows(db: sqlite3.Connection) -> int:
    rows = ((table, *row) for table in _tables(db) for row in db.execute(f"SELECT * FROM {table}"))
    return _of_the_schema(db) + sum(map(_hash, rows))


def _tables(db: sqlite3.Connection) -> list[str]:
    found = db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'checksum'")
    return [name for (name,) in found]


def _hash(row: tuple[object, ...]) -> int:
    return xxhash.xxh3_128_intdigest(ascii(row).encode())


def _stored(db: sqlite3.Connection) -> int:
    ((value,),) = db.execute("SELECT value FROM checksum")
    return int(value, 16)


def _store(db: sqlite3.Connection, value: int) -> None:
    db.execute("UPDATE checksum SET value = ?", (f"{value % _MODULUS:x}",))
