"""Ends vLLM's core process and its workers when the generator dies, or they would keep their GPUs.

With several GPUs the core imports nothing of ours, and vLLM has no hook in it. But the core is sent vLLM's
config as a pickle, so a value in the config can start a thread there. That happens once the core has
imported vLLM, and before it starts a worker or takes a GPU. A core that is orphaned earlier ends only then.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import psutil


class TiedToGenerator(str):
    """A string that, unpickled in a child of this process, makes the child exit when this process dies."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (str(self), os.getpid())


def _unpickle(text: str, generator_pid: int) -> str:
    if os.getpid() == generator_pid:  # a copy
        return TiedToGenerator(text)
    threading.Thread(target=_exit_when_orphaned, args=(generator_pid,), daemon=True).start()
    return text


def _exit_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    # A new worker notices our death only once it has imported vLLM, so we end the workers ourselves.
    # Any that start from now on join a new group. With setpgid, the kernel could hang up on the old one.
    os.setsid()
    try:
        for worker in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
