"""Keeping the `TaskMemory` and the ledger in step. It hears of a group once the ledger has it."""

from functools import partial

from areal_bus.controller.ledger import Ledger
from areal_bus.controller.storage import Storage
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.schedule.task_memory import TaskMemory, outcome_of
from areal_bus.store.history import Outcome


def remember(storage: Storage, memory: TaskMemory, slot: Slot, figures: GroupFigures | None) -> None:
    if figures and (outcome := outcome_of(figures)):
        record = partial(storage.ledger.record_outcome, slot, outcome)
        storage.journal.call(record, then=partial(memory.note, outcome=outcome))


def recall(ledger: Ledger) -> TaskMemory:
    memory = TaskMemory()
    rows = ledger.db.execute(
        """SELECT row, has_signal, length FROM outcomes CROSS JOIN groups USING (position, attempt)
        WHERE state != 'expired' ORDER BY position"""
    )
    for key, *outcome in rows:
        memory.note(key, Outcome(*outcome))
    return memory
