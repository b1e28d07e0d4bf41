"""Ends vLLM's core process and its workers when the generator dies, or they would keep their GPUs.

With several GPUs the core imports nothing of ours, and vLLM has no hook in it. But the core is sent vLLM's
config as a pickle before it does anything else, so a value in the config can start a thread there.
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
    os.setpgid(0, 0)  # any that the main thread starts from now on join this new group
    try:
        for worker in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
