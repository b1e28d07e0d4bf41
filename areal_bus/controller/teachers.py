"""Keeping a run's record of its teacher, as the controller starts."""

from functools import partial

import structlog

from areal_bus.controller.ledger import Ledger
from areal_bus.models.teacher import Teacher
from areal_bus.store.folder import RunInfo

log = structlog.get_logger()


def record_the_teacher(teacher: Teacher | None, info: RunInfo, ledger: Ledger) -> None:
    """If the run had none, the groups that wait have no scores, so their tasks are tried again."""
    if teacher and not info.teacher_fingerprint and (unscored := ledger.history().ready):
        log.info(f"the run now has a teacher, so the {len(unscored)} groups that wait are generated again")
        ledger.transact([partial(ledger.expire, unscored)])
    info.teacher_fingerprint = teacher.fingerprint if teacher else None
    info.teacher_commit = teacher.commit if teacher else None
