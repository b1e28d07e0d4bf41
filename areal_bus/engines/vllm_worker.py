"""Imported by vLLM's own processes, which would outlive a killed generator and keep its GPU."""

import multiprocessing
import os
import threading
from multiprocessing.process import BaseProcess


class WorkerExtension:
    """Naming this class is what makes vLLM import the module."""


def _exit_after(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)


if _parent := multiprocessing.parent_process():
    threading.Thread(target=_exit_after, args=(_parent,), daemon=True).start()
