"""All the processes below this one, including those that start a new session or lose their parent."""

import ctypes
import os
import sys
import time
from collections.abc import Container, Sequence
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_KILLING_S = 3.0  # a process that waits for a disk or a GPU may take longer, but it does die
_adopter: int | None = None  # this process's id, if it has started everything below it


def adopt_orphans() -> None:
    """From now on a descendant whose parent dies becomes our child, and not init's.

    Not in a process that has children already, as after a shell's `exec`, or that is itself init.
    It could not tell its own orphans from others'.
    """
    global _adopter
    if os.getpid() == 1 or psutil.Process().children():
        return
    _adopter = os.getpid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(spare: Container[int] = ()) -> None:
    """Kill and reap them, except the children in `spare` and what lies below those. See `adopt_orphans`."""
    if _adopter != os.getpid():
        return
    deadline = time.monotonic() + _LONGEST_KILLING_S
    # Again and again, because one may fork before its signal arrives.
    while children := [child for child in psutil.Process().children() if child.pid not in spare]:
        for child in children:
            with suppress(psutil.Error):
                for process in (child, *child.children(recursive=True)):
                    with suppress(psutil.Error):
                        process.kill()
            with suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)
        if time.monotonic() > deadline:
            return
        time.sleep(0.002)


def use_more_memory(processes: Sequence[psutil.Process], limit_bytes: int) -> bool:
    """It counts resident memory. Shared pages count once, which is slow to tell and so comes last."""
    return all(
        sum(_memory(process, exactly) for process in processes) > limit_bytes for exactly in (False, True)
    )


def _memory(process: psutil.Process, exactly: bool) -> int:
    with suppress(psutil.Error, AttributeError):
        if exactly:
            return process.memory_full_info().pss
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
