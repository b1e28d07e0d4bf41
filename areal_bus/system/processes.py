"""Child processes, and their descendants, that never outlive their parent."""

import asyncio
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from asyncio.subprocess import Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from areal_bus.system import reaper

REPLACES_A_DEAD_PROCESS = "AREAL_BUS_REPLACEMENT"  # set for a role that its supervisor has started again
_PARENT = "AREAL_BUS_PARENT"
_PR_SET_PDEATHSIG = 1


def python_module(module: str, *arguments: str) -> list[str]:
    # -P keeps a user's own math.py or random.py in the working folder from shadowing the real one.
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """A child's environment, with this process's id for `die_with_parent`."""
    return {**os.environ, **extra, _PARENT: str(os.getpid())}


async def spawn(command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> Process:
    """Start a child in a new session: Ctrl-C then reaches only us, and one signal reaches its children."""
    inherited = child_environment(environment)
    return await asyncio.create_subprocess_exec(*command, env=inherited, start_new_session=True, **streams)


def signal_group(process: Process, number: signal.Signals) -> None:
    if process.returncode is not None and psutil.pid_exists(process.pid):
        return  # the system has given its id to another, which it does only once the group is empty
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def has_a_pending_signal(pid: int, *numbers: signal.Signals) -> bool:
    """Whether a suspended process would get one of these if it went on. Linux only."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"ShdPnd:"):
                return any(int(line.split()[1], 16) >> (number - 1) & 1 for number in numbers)
    return False


def kill_descendants_at_exit() -> None:
    """However this process ends, and even those that have left its session. See reaper.py."""
    pid, ours = os.getpid(), Path("/proc/self")
    # Another namespace's /proc would give our ids to other processes.
    if not ours.is_symlink() or ours.readlink().name != str(pid) or (start := reaper.started_at(pid)) is None:
        return
    if (marker := reaper.marker(pid, start)) not in os.environ:  # it is there after `start_over`
        # It holds our output open, so whoever reads that to its end has waited for the clean-up.
        command = [sys.executable, "-I", "-S", reaper.__file__, str(pid), str(start)]
        subprocess.run(command, stdin=subprocess.DEVNULL, cwd="/", start_new_session=True, check=True)
        os.environ[marker] = "1"


def start_over(command: Sequence[str]) -> NoReturn:
    """Replace this process with `command`, which keeps its process id and still dies with its parent."""
    sys.stderr.flush()
    os.execv(command[0], list(command))


async def exit_if_loop_hangs(limit_s: float) -> NoReturn:
    """Exit with every thread's stack if the event loop stands still. It works even if the GIL is held."""
    try:
        while True:
            faulthandler.dump_traceback_later(2 * limit_s, exit=True)
            await asyncio.sleep(limit_s / 2)
    finally:
        faulthandler.cancel_dump_traceback_later()


def die_with_parent() -> None:
    """Make a process that `spawn` started die with its parent. Call it first. Elsewhere it does nothing."""
    parent = int(os.environ.pop(_PARENT, 0))
    if not parent:
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # works even if we are stuck in C code
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_poll_parent, args=(parent,), daemon=True).start()


def _poll_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
