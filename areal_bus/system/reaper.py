"""Kills a process's descendants once it has ended, however it ended. Linux only.

A process that is killed cannot clean up, and its orphans are then no longer its children. So this script runs
beside it, and knows them in two ways: it has seen them as descendants, or they are orphans with a variable
that only that process sets. Children that the process had before are not its own: a shell leaves them to
the command that it `exec`s. The script imports nothing of ours, so that it starts in milliseconds.
"""

import itertools
import os
import signal
import sys
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_POLL_S, _POLLS_PER_SEARCH = 0.1, 5
_DEATH_WAIT_S = 10.0
Known = dict[int, int]  # each process's start time, by its id, which the system may give out again


def _stat(pid: int) -> list[bytes]:
    """The fields from the state on, or none if it has gone. A passing error must not look like its end."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


def started_at(pid: int) -> int | None:
    """In clock ticks. None if the process has ended."""
    fields = _stat(pid)
    return int(fields[19]) if fields and fields[0] not in (b"Z", b"X") else None


def marker(pid: int, start: int) -> str:
    return f"AREAL_BUS_WITHIN_{pid}_{start}"


def _with_descendants(known: Known, spared: Known) -> Known:
    found = {pid: start for pid, start in known.items() if started_at(pid) == start}
    parents = list(found)
    while parents:
        for child, start in _living(_children(parents.pop())):
            if child not in found and spared.get(child) != start:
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


def _marked(variable: str, since: int, parents: Container[int]) -> Known:
    """One with another parent has only a copy of the environment, as a job from `sbatch` does."""
    found = {}
    for pid, start in _living(int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()):
        with suppress(OSError, IndexError):
            is_a_candidate = start >= since and int(_stat(pid)[1]) in parents
            if is_a_candidate and variable.encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                found[pid] = start
    return found


def _reap(owner: int, since: int, spared: Known) -> None:
    spared |= _living([os.getpid()])  # at first we are a descendant too
    known, polls = {owner: since}, itertools.count()
    while started_at(owner) == since:
        if next(polls) % _POLLS_PER_SEARCH == 0:
            known = _with_descendants(known, spared)
        time.sleep(_POLL_S)
    deadline, parents = time.monotonic() + _DEATH_WAIT_S, {owner}
    while time.monotonic() < deadline:
        # We are the owner's orphan too, so our parent adopts the others, once their own has wholly ended.
        parents |= {os.getppid(), *known}
        known = _with_descendants(known, spared) | _marked(f"{marker(owner, since)}=1", since, parents)
        if not known:
            return
        known = _with_descendants(known, spared)
        for pid, start in known.items():
            with suppress(OSError):
                if started_at(pid) == start:
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _main(owner: int, since: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    spared = dict(_living(_children(owner)))  # the owner waits for us, and so starts nothing meanwhile
    if not os.fork():  # so that the owner has no child to wait for, or to kill
        _reap(owner, since, spared)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
