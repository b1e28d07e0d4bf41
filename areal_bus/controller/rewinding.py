"""Taking a ledger back to the end of an earlier step, for a branch or a repair."""

from functools import partial

from areal_bus.config.schema import Config
from areal_bus.controller.ledger import Ledger
from areal_bus.events import Status
from areal_bus.store.data_record import DataRecord, OrderChange

LEFT_THE_DATA = "left_the_data"  # the state of a task that would be tried again, but is gone


def rewind(ledger: Ledger, step: int, data: DataRecord) -> None:
    """Each task that no batch up to `step` settled is given out again. Call it inside a transaction."""
    run = ledger.db.execute
    for table in ("steps", "checkpoints", "evaluations"):
        run(f"DELETE FROM {table} WHERE step > ?", (step,))
    settled = "SELECT position, attempt FROM groups WHERE step <= ?"
    for table in ("waiting", "outcomes"):
        run(f"DELETE FROM {table} WHERE (position, attempt) NOT IN ({settled})", (step,))
    run("UPDATE groups SET state = 'expired', step = NULL WHERE step IS NULL OR step > ?", (step,))
    reached = ledger.value("SELECT MAX(position) + 1 FROM groups WHERE step NOT NULL") or 0
    change = data.change
    run("DELETE FROM groups WHERE position >= ?", (max(reached, change.position if change else 0),))
    if change:
        _give_out_earlier_tasks(ledger, change, {None, *data.left_out}, reached)
        ledger.write_file(ledger.folder.data_reading, data.model_dump_json() + "\n")


def _give_out_earlier_tasks(ledger: Ledger, change: OrderChange, gone: set[int | None], reached: int) -> None:
    """Before the point where the data changed, only the ledger knows which task a position had."""
    run, this = ledger.db.execute, "WHERE position = ? AND attempt = ?"
    given_out = "INSERT OR IGNORE INTO groups VALUES (?, 0, NULL, NULL, NULL, 0, 'expired', NULL)"
    ledger.db.executemany(given_out, zip(range(reached, change.position)))  # a rebuilt ledger lacks them
    # A group that was ready when its row left was lent a task, which has a position of its own too.
    taken = {(change.epoch, task) for task in change.rest}
    taken.update(run("SELECT epoch, row FROM groups WHERE step NOT NULL"))
    for slot in ledger.history().lost:
        if slot.position < change.position:
            key = slot.position, slot.attempt
            recorded = run(f"SELECT epoch, row FROM groups {this}", key).fetchone()
            epoch, task = change.unfinished.pop(slot.position, recorded)
            if task is None or change.rows[task] in gone or (epoch, task) in taken:
                run(f"UPDATE groups SET state = ? {this}", (LEFT_THE_DATA, *key))
            else:
                change.unfinished[slot.position] = epoch, task
                taken.add((epoch, task))


def forget_missing_weights(ledger: Ledger) -> None:
    """The trainer writes the newest version again. An earlier one's open evaluation is given up."""
    history = ledger.history()
    for step in history.checksums:
        if not ledger.folder.weights(step).exists():
            ledger.replace_version(step, "")
            ledger.db.execute("DELETE FROM evaluations WHERE step = ? AND result IS NULL", (step,))


def leave_stopped(ledger: Ledger, output: str, config: Config | None, keep_status: bool = False) -> None:
    """Write the files that show a stopped run, where the ledger now ends."""
    version = ledger.value("SELECT COUNT(checksum) FROM steps")
    status = Status(
        output=output,
        state="stopped",
        version=version,
        steps=config.train.steps if config else version,
        waiting_for=None,
        error=None,
        running_groups=0,
        ready_groups=ledger.value("SELECT COUNT(*) FROM groups WHERE state = 'ready'"),
        rejected_events=0,
        given_up=0,
        ranks=config.train.ranks if config else 1,
        ranks_joined=0,
        workers=[],
        ports={},
    )
    text = ledger.folder.status.read_text() if keep_status else status.model_dump_json()
    ledger.transact([partial(ledger.write_file, ledger.folder.status, text), ledger.remember_files])
    ledger.rebuild_files()
