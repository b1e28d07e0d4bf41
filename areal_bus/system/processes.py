"""Child processes that never outlive their parent."""

import asyncio
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from asyncio.subprocess import Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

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
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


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
