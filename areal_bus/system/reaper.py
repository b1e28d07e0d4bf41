"""Kills a process's descendants once it has ended, however it ended. Linux only.

A process that is killed cannot clean up, and its orphans are then no longer its children. So this script runs
beside it, and knows them in two ways: it has seen them as descendants, or they have inherited a variable
that only that process sets. It imports nothing of ours, so that it starts in milliseconds.
"""

import itertools
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_POLL_S, _POLLS_PER_SEARCH = 0.1, 5
_DEATH_WAIT_S = 10.0
Known = dict[int, int]  # each process's start time, by its id, which the system may give out again


def started_at(pid: int) -> int | None:
    """In clock ticks. None if the process has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else int(fields[18])


def marker(pid: int, start: int) -> str:
    return f"AREAL_BUS_WITHIN_{pid}_{start}"


def _with_descendants(known: Known) -> Known:
    found = {pid: start for pid, start in known.items() if started_at(pid) == start}
    parents = list(found)
    while parents:
        for child, start in _living(_children(parents.pop())):
            if child not in found and child != os.getpid():  # at first we are a descendant too
                found[child] = start
                parents.append(child)
    return found


def _children(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                yield from map(int, (thread / "children").read_bytes().split())


def _living(pids: Iterable[int]) -> Iterator[tuple[int, int]]:
    return ((pid, start) for pid in pids if (start := started_at(pid)) is not None)


def _marked(owner: int, since: int) -> Known:
    variable, found = f"{marker(owner, since)}=1".encode(), {}
    for pid, start in _living(int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()):
        with suppress(OSError):
            if start >= since and variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                found[pid] = start
    return found


def _reap(owner: int, since: int) -> None:
    known, polls = {owner: since}, itertools.count()
    while started_at(owner) == since:
        if next(polls) % _POLLS_PER_SEARCH == 0:
            known = _with_descendants(known)
        time.sleep(_POLL_S)
    deadline = time.monotonic() + _DEATH_WAIT_S
    while (known := _with_descendants(known | _marked(owner, since))) and time.monotonic() < deadline:
        for pid in known:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    if not os.fork():  # so that the owner has no child to wait for, or to kill
        _reap(*map(int, sys.argv[1:]))
