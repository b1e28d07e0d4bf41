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
    said = [
        ("error:", status.error),
        *(("warning:", warning) for warning in status.warnings),
        ("waiting for", status.waiting_for),
        ("verdict:", status.verdict.advice if status.verdict else None),
    ]
    return [(label, printable(text)) for label, text in said if text]


def worker_table(workers: Sequence[WorkerStatus], widest_cell: int = 100) -> list[str]:
    rows = [["ROLE", "HOST", "PID", "DEVICE", "VERSION", "LOAD", "BUSY", "HEARD"]]
    for each in workers:
        version = "loading" if not each.ready else "-" if each.version is None else each.version
        load = f"{each.load}/{each.capacity}" if each.capacity or each.load else "-"
        busy = "-" if each.busy is None else f"{each.busy:.0%}"
        cells = each.role, each.host, each.pid, each.device, version, load, busy, f"{each.silent_s} s ago"
        rows.append([_shortened(one_line(str(cell)), widest_cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shortened(cell: str, width: int) -> str:
    """From the middle, because hosts differ at either end."""
    return cell if len(cell) <= width else f"{cell[: (width - 1) // 2]}…{cell[-(width // 2) :]}"
