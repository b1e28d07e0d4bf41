"""A grader's parent process, which limits its memory and ends whatever it has started.

    reward worker -> keeper -> grader -> the reward's own processes

The keeper runs no user code, so it still acts when the grader is stuck or dead, or the worker was killed.
"""

import os
import select
import signal
import time
from contextlib import suppress

import psutil

from areal_bus.system.descendants import adopt_orphans, kill_descendants, use_more_memory
from areal_bus.system.proc import proc_is_ours
from areal_bus.system.processes import child_environment, die_with_parent

OUT_OF_MEMORY = 86  # the keeper's exit status
_LOOK_EVERY_S = 0.05
_SHARE_OF_A_CORE = 0.01  # for each of finding and measuring the processes, which is slow on a large machine
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def fork_a_kept_grader(worker: int, memory_mb: int | None) -> None:
    """Returns in the new process only. This one becomes its keeper, until either it or the worker ends."""
    if proc_is_ours():
        adopt_orphans()
    else:  # we can neither find nor measure processes. The worker still ends our process group.
        memory_mb = None
    os.environ.update(child_environment({}))
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)  # until there is a handler that cleans up
    if not (grader := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
        die_with_parent()
        return
    status = 1
    try:
        status = _keep(grader, worker, memory_mb)
    finally:
        kill_descendants()
        os._exit(status)


def _keep(grader: int, worker: int, memory_mb: int | None) -> int:
    signals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (*_ENDING, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
    wakers = [signals]
    with suppress(AttributeError, OSError):  # where there is no such file, the next look finds out
        wakers.append(os.pidfd_open(worker))
    limit = _MemoryLimit(memory_mb) if memory_mb else None
    while os.getppid() == worker and grader not in _reap():
        if limit and limit.is_exceeded():
            return OUT_OF_MEMORY
        woken = select.select(wakers, [], [], _LOOK_EVERY_S)[0]
        if signals in woken and {*os.read(signals, 4096)} & {*_ENDING}:
            break
    return 1


def _reap() -> list[int]:
    ended = []
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


class _MemoryLimit:
    def __init__(self, memory_mb: int) -> None:
        self._bytes = memory_mb << 20
        self._processes: list[psutil.Process] = []
        self._find_at = self._measure_at = 0.0

    def is_exceeded(self) -> bool:
        if time.monotonic() >= self._find_at:
            started = time.process_time()
            self._processes = psutil.Process().children(recursive=True)
            self._find_at = _next_time(started)
        if time.monotonic() < self._measure_at:
            return False
        started = time.process_time()
        is_over = use_more_memory(self._processes, self._bytes)
        self._measure_at = _next_time(started)
        return is_over


def _next_time(started: float) -> float:
    return time.monotonic() + (time.process_time() - started) / _SHARE_OF_A_CORE
