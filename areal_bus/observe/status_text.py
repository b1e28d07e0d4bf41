"""A run's status in plain lines."""

from collections.abc import Iterator, Sequence

from areal_bus.events import Status, WorkerStatus
from areal_bus.observe.text import one_line, printable


def status_lines(status: Status) -> Iterator[str]:
    yield f"{one_line(status.output)}: {status.state}, step {status.version} of {status.steps}"
    yield from (f"{label} {text}" for label, text in remarks(status))
    if status.workers:
        yield f"groups: {status.running_groups} running, {status.ready_groups} ready"
        yield f"trainer ranks: {status.ranks_joined} of {status.ranks} have joined"
        yield from worker_table(status.workers)


def remarks(status: Status) -> list[tuple[str, str]]:
    labelled = [
        ("error:", status.error),
        *(("warning:", warning) for warning in status.warnings),
        ("waiting for", status.waiting_for),
        ("verdict:", status.verdict.advice if status.verdict else None),
    ]
    return [(label, printable(text)) for label, text in labelled if text]


def worker_table(workers: Sequence[WorkerStatus], widest_cell: int = 100) -> list[str]:
    rows = [["ROLE", "HOST", "PID", "DEVICE", "VERSION", "LOAD", "BUSY", "HEARD"]]
    for worker in workers:
        version = "loading" if not worker.ready else "-" if worker.version is None else worker.version
        load = f"{worker.load}/{worker.capacity}" if worker.capacity or worker.load else "-"
        busy = "-" if worker.busy is None else f"{worker.busy:.0%}"
        heard = f"{worker.silent_s} s ago"
        cells = worker.role, worker.host, worker.pid, worker.device, version, load, busy, heard
        rows.append([_shortened(one_line(str(cell)), widest_cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shortened(cell: str, width: int) -> str:
    """Cut out the middle, because host names may differ at either end."""
    return cell if len(cell) <= width else f"{cell[: (width - 1) // 2]}…{cell[-(width // 2) :]}"
