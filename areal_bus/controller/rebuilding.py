"""Filling a new ledger from the run folder's other files, when the old one is lost."""

import itertools
import json
from contextlib import suppress

from areal_bus.controller.ledger import Ledger
from areal_bus.errors import UserError
from areal_bus.records import JsonObject
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.schedule.task_memory import outcome_of
from areal_bus.store.damage import Damaged
from areal_bus.store.data_record import task_key
from areal_bus.store.files import digest
from areal_bus.store.folder import RunFolder
from areal_bus.store.history import SettledGroup, StepRecord, read_history
from areal_bus.store.lines import stored_rows
from areal_bus.store.rollouts import read_rollouts
from areal_bus.weights.manifest import MANIFEST

_EVALUATION_FIELDS = "step", "set", "accuracy", "stderr", "setup"
_METRICS_FIELDS = "step", "elapsed_s", "reward_mean", "staleness_max", "samples", "response_tokens", "dropped"


def rebuild(ledger: Ledger, batch_size: int) -> list[str]:
    """Call it inside a transaction. Returns notes on what had to be estimated."""
    folder = ledger.folder
    history, run = read_history(folder.history), ledger.db.execute
    metrics = {row["step"]: row for row in stored_rows(folder.metrics, _METRICS_FIELDS)}
    metrics |= {step: record.metrics for step, record in history.items() if record.metrics}
    in_a_row = next(step for step in itertools.count() if step + 1 not in metrics)
    last = max([in_a_row, *history, *folder.numbered("checkpoints")])
    for step in range(1, last + 1):
        if step not in history:
            with suppress(OSError, Damaged, UserError):
                history[step] = _in_the_batch(folder, step)
        manifest, row = folder.weights(step) / MANIFEST, metrics.get(step)
        checksum = digest(manifest) if manifest.is_file() else ""
        run("INSERT INTO steps VALUES (?, ?, ?, '')", (step, row and json.dumps(row), checksum))
    groups = {step: record.groups for step, record in history.items()}
    unknown = [step for step in range(1, last + 1) if step not in groups]
    known = {group.position for settled in groups.values() for group in settled}
    free = (position for position in itertools.count() if position not in known)
    for step in unknown:
        groups[step] = [
            SettledGroup(next(free), 0, None, None, None, fate)
            for fate in _fates(metrics.get(step), batch_size)
        ]
    _insert_groups(ledger, groups)
    for record in history.values():
        for group, outcome in zip(record.groups, record.outcomes, strict=False):
            if outcome:
                ledger.record_outcome(Slot(group.position, group.attempt, 0), outcome)
    for result in stored_rows(folder.evals, _EVALUATION_FIELDS):
        if result["step"] in range(last + 1):
            run(
                "REPLACE INTO evaluations VALUES (?, ?, ?)",
                (result["step"], result["set"], json.dumps(result)),
            )
    for step in folder.numbered("checkpoints"):
        ledger.record_checkpoint(step, None, verified=True)  # the caller drops those that are not
    ledger.record_incarnation(max(folder.numbered("staging"), default=0), 0, 0)
    if not unknown:
        return []
    return [
        f"No record is left of the tasks of {len(unknown)} steps, up to step {unknown[-1]}. They are "
        "taken to be the earliest that no other step had, so a few may be trained twice or not at all."
    ]


def _in_the_batch(folder: RunFolder, step: int) -> StepRecord:
    groups, outcomes = [], []
    for rollout in read_rollouts(folder.rollouts(step)):
        position, attempt = map(int, rollout.lease.removeprefix("g").split("."))
        task = task_key(rollout.group.source, rollout.row)
        groups.append(SettledGroup(position, attempt, rollout.epoch, task, None, rollout.fate))
        outcomes.append(outcome_of(GroupFigures.of(rollout.group)))
    return StepRecord(step, groups, None, outcomes)


def _fates(metrics: JsonObject | None, batch_size: int) -> list[str]:
    dropped = metrics["dropped"] if metrics else {}
    return ["trained"] * batch_size + [
        fate for fate in dropped if fate != "expired" for _ in range(dropped[fate])
    ]


def _insert_groups(ledger: Ledger, groups: dict[int, list[SettledGroup]]) -> None:
    """A position that no step settled was still being worked on, and is given out again."""
    insert = "INSERT OR IGNORE INTO groups VALUES (?, ?, ?, ?, NULL, COALESCE(?, 0), ?, ?)"
    ledger.db.executemany(insert, ((*group, step) for step, settled in groups.items() for group in settled))
    end = ledger.value("SELECT MAX(position) FROM groups") or 0
    ledger.db.executemany(insert, ((position, 0, None, None, 0, "expired", None) for position in range(end)))
