"""Finding a live controller that the lock file does not name. Those of the first release left it empty."""

import json
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from areal_bus.system.identity import ProcessIdentity
from areal_bus.system.network import is_loopback

SUPERVISED = "AREAL_BUS_SUPERVISED"  # in the environment of a process whose parent would start it again
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, psutil.Error)


def on_this_machine(lock: Path) -> list[ProcessIdentity]:
    """The process that run.json names, if it has this very lock file open. Any supervisor comes before it."""
    with suppress(*_UNREADABLE):
        process = psutil.Process(json.loads(lock.with_name("run.json").read_bytes())["pid"])
        ours = [thread.id for thread in psutil.Process().threads()]  # a thread's id passes for a pid
        files = [] if process.pid in ours else process.open_files()
        if any(file.path.endswith(lock.name) and lock.samefile(file.path) for file in files):
            pids = [process.ppid(), process.pid] if SUPERVISED in process.environ() else [process.pid]
            return list(map(ProcessIdentity.of, pids))
    return []


def listens_elsewhere(lock: Path) -> bool:
    """Whether this folder's run is of the first release, has not ended, and has all its ports still open."""
    with suppress(*_UNREADABLE):
        info, status = (json.loads(lock.with_name(name).read_bytes()) for name in ("run.json", "status.json"))
        host = info["address"].removeprefix("tcp://").rpartition(":")[0]
        may_be_live = info["format"] == 1 and lock.parent.samefile(status["output"])  # and is no copy
        if may_be_live and status["state"] in ("running", "stopping") and not is_loopback(host):
            for port in info["ports"].values():
                socket.create_connection((host, port), timeout=2).close()
            return bool(info["ports"])
    return False
