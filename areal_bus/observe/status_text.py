"""A run's status in plain lines."""

from collections.abc import Collection, Iterator, Sequence

from areal_bus.events import Status, WorkerStatus
from areal_bus.observe.text import one_line, printable

_LATEST_CHANGES = 5


def status_lines(status: Status) -> Iterator[str]:
    yield f"{one_line(status.output)}: {status.state}, step {status.version} of {status.steps}"
    yield from (f"{label} {text}" for label, text in remarks(status))
    if status.workers:
        yield f"groups: {status.running_groups} running, {status.ready_groups} ready"
        yield f"trainer ranks: {status.ranks_joined} of {status.ranks} have joined"
        yield from worker_table(status.workers, borrowers=status.split.borrowers if status.split else ())


def remarks(status: Status) -> list[tuple[str, str]]:
    labelled = [
        ("error:", status.error),
        *(("warning:", warning) for warning in status.warnings),
        ("waiting for", status.waiting_for),
        ("verdict:", status.verdict.advice if status.verdict else None),
        *_split_remarks(status),
    ]
    return [(label, printable(text)) for label, text in labelled if text]


def _split_remarks(status: Status) -> Iterator[tuple[str, str]]:
    if not (split := status.split):
        return
    generators = "" if split.generators is None else f", generators {split.generators}"
    count = len(split.changes)
    changes = f"{count} change{'s' if count > 1 else ''}" if count else "no change"
    borrowers = [worker for worker in status.workers if worker.name in split.borrowers and worker.ready]
    lent = sum(worker.load for worker in borrowers)
    lending = f"; {len(borrowers)} more on the trainer's devices, with {lent} answers" if borrowers else ""
    yield "split:", f"ranks {status.ranks}{generators}, after {changes}{lending}"
    for change in split.changes[-_LATEST_CHANGES:]:
        cost = "" if change.lost_s is None else f". It took {change.lost_s:g} s"
        yield "changed", change.describe() + cost


def worker_table(
    workers: Sequence[WorkerStatus], widest_cell: int = 100, borrowers: Collection[str] = ()
) -> list[str]:
    rows = [["ROLE", "HOST", "PID", "DEVICE", "VERSION", "LOAD", "BUSY", "HEARD"]]
    for worker in workers:
        version = "loading" if not worker.ready else "-" if worker.version is None else worker.version
        load = f"{worker.load}/{worker.capacity}" if worker.capacity or worker.load else "-"
        busy = "-" if worker.busy is None else f"{worker.busy:.0%}"
        heard = f"{worker.silent_s} s ago"
        role = "borrower" if worker.name in borrowers else worker.role
        cells = role, worker.host, worker.pid, worker.device, version, load, busy, heard
        rows.append([_shortened(one_line(str(cell)), widest_cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shortened(cell: str, width: int) -> str:
    """Cut out the middle, because host names may differ at either end."""
    return cell if len(cell) <= width else f"{cell[: (width - 1) // 2]}…{cell[-(width // 2) :]}"
