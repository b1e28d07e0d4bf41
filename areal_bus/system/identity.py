"""Naming a process so that no other is taken for it, on another machine or after its id is reused."""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, Field

_PROC = Path("/proc")
_BOOT_ID = _PROC / "sys/kernel/random/boot_id"


class ProcessIdentity(BaseModel, frozen=True):
    host: str
    table: str  # the process table that `pid` counts in: a boot of that host, and a container in it
    pid: int = Field(gt=0, lt=1 << 31)
    started: str | None

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(host=socket.gethostname(), table=_process_table(), pid=pid, started=_start_time(pid))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self) -> bool | None:
        """None if that cannot be told from here. A frozen process is alive."""
        if not self.started or (self.host, self.table) != (socket.gethostname(), _process_table()):
            return None
        if started := _start_time(self.pid):
            return started == self.started
        is_hidden = psutil.pid_exists(self.pid) and _BOOT_ID.exists() and not (_PROC / str(self.pid)).exists()
        return None if is_hidden else False  # /proc may hide other users' processes

    def send(self, *numbers: signal.Signals) -> bool:
        """Signal it only if it is provably this very process. Returns whether that was done."""
        with suppress(ProcessLookupError, PermissionError):
            if self.is_alive():
                for number in numbers:
                    os.kill(self.pid, number)
                return True
        return False


def network_identity() -> str:
    """Processes for which this is equal share their loopback addresses."""
    return f"{_boot()} {_namespace('net')}"


def _process_table() -> str:
    return f"{_boot()} {_namespace('pid')} {_namespace('time')}"


def _boot() -> str:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def _namespace(kind: str) -> str:
    try:
        return str((_PROC / "self/ns" / kind).readlink())
    except OSError:
        return ""


def _start_time(pid: int) -> str | None:
    """None if it has ended. On Linux it is in ticks since boot, so setting the clock is harmless."""
    with suppress(OSError, psutil.Error):
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if not _BOOT_ID.exists():
            return str(process.create_time())
        return (_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return None
