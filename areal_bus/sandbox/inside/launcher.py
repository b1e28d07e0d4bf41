"""A warm Python that forks a confined process for each program.

It starts with an empty environment and never reads a job, so a fork's memory holds nothing worth finding.
"""

import fcntl
import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
from typing import NoReturn

from . import jobs
from .confine import Confinement


def main() -> None:
    sys.path.pop()  # the folder that we were loaded from
    control = socket.socket(fileno=int(sys.argv[1]))
    confinement = Confinement(sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    gc.freeze()  # or a fork's first collection would copy all of this memory
    while True:
        message, files, _, _ = socket.recv_fds(control, 1 << 16, 8)
        if not message:
            return
        if files:
            reply = os.fork() or _run_confined(confinement, files)
            for file in files:
                os.close(file)
        elif message == b"pytest":
            reply = _import_pytest()
        elif message.startswith(b"gym "):
            control.send(_prepare_scorer(*message.decode().split(" ", 2)[1:]).encode(errors="replace"))
            continue
        else:
            reply = _wait_or_kill(*json.loads(message))
        control.send(json.dumps(reply).encode())


def _import_pytest() -> int:
    """Once here, and not in every fork."""
    for name in ("unittest.mock", f"{__package__}.pytest_runner"):
        importlib.import_module(name)
    gc.freeze()
    return 0


def _prepare_scorer(name: str, options_json: str) -> str:
    """Returns "ready", or the error."""
    try:
        importlib.import_module(f"{__package__}.gym").scorer(name, options_json)
    except Exception as error:
        return repr(error)[:1000]
    gc.freeze()
    return "ready"


def _run_confined(confinement: Confinement, files: list[int]) -> NoReturn:
    """The files become numbers 0, 1, 2 and so on, and no other stays open."""
    status = 1
    try:
        confinement.restrict_files()
        for number, file in enumerate([fcntl.fcntl(file, fcntl.F_DUPFD, 32) for file in files]):
            os.dup2(file, number)
        os.closerange(len(files), 1024)
        confinement.restrict_the_rest()
        status = jobs.run()
    finally:
        os._exit(status)


def _wait_or_kill(pid: int, timeout_s: float) -> int:
    """Its exit status, after killing it if it does not end in time."""
    deadline = time.monotonic() + timeout_s
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if (left_s := deadline - time.monotonic()) > 0:
            signal.sigtimedwait([signal.SIGCHLD], left_s)
        else:
            os.kill(pid, signal.SIGKILL)
            ended = os.waitpid(pid, 0)
            break
    return os.waitstatus_to_exitcode(ended[1])
