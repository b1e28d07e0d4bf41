"""Starting vLLM's processes by fork, because each would spend many seconds importing vLLM again."""

import gc
import importlib
import os
import signal
import sys
import traceback
from contextlib import contextmanager, suppress
from multiprocessing import util
from pathlib import Path
from unittest import mock

import torch

_IMPORTS = (
    "areal_bus.engines.vllm_engine",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen2",
)


@contextmanager
def spawning_by_fork():
    """A spawned process still gets its arguments as a pickle, and only its own files."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        if torch.cuda.is_available():  # CUDA does not survive a fork
            yield
            return
        for module in _IMPORTS:
            importlib.import_module(module)
        spawn = util.spawnv_passfds

        def start(python, arguments, files):
            if "--multiprocessing-fork" not in arguments:
                return spawn(python, arguments, files)
            return os.fork() or _run(arguments[arguments.index("-c") + 1], files)

        with mock.patch.object(util, "spawnv_passfds", start):
            yield


def _run(code, files):
    status = 1
    try:
        gc.freeze()
        signal.set_wakeup_fd(-1)
        sys.stdout, sys.stderr, sys.argv = sys.__stdout__, sys.__stderr__, ["-c", "--multiprocessing-fork"]
        # Replaced rather than closed, because an inherited object could later close a number that is reused.
        nothing = os.open(os.devnull, os.O_RDWR)
        for file in {int(path.name) for path in Path("/dev/fd").iterdir()} - {0, 1, 2, *files}:
            with suppress(OSError):
                os.dup2(nothing, file)
        if os.environ.get("TORCHDYNAMO_DISABLE"):  # torch read it on import, before the engine had set it
            torch.compiler.set_stance("force_eager")
        exec(code, {})
    except SystemExit as exit:
        status = exit.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
