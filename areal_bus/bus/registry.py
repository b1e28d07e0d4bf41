"""How a worker with no address finds a controller of the same user on the same machine."""

import fcntl
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from areal_bus.bus.keys import config_folder
from areal_bus.bus.sockets import Address
from areal_bus.errors import UserError
from areal_bus.store.files import is_locked


def _folder() -> Path:
    return config_folder() / "runs" / socket.gethostname()  # homes are shared between a cluster's nodes


@contextmanager
def registered(address: Address, output: str) -> Iterator[None]:
    """An entry is valid only while it is locked, so a killed controller's entry is ignored."""
    path = _folder() / f"{os.getpid()}-{address.port}.json"
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w")
    except OSError:  # with a read-only home, workers need --controller
        yield
        return
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump({"address": str(address), "output": output}, file)
        file.flush()
        partial.rename(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def local_controller() -> Address | None:
    runs = {}
    for path in _folder().glob("*.json"):
        with suppress(FileNotFoundError):
            if is_locked(path):
                entry = json.loads(path.read_text())
                runs[entry["address"]] = entry["output"]
            else:
                path.unlink()
    if len(runs) > 1:
        choices = "".join(f"\n  --controller {address}  for {output}" for address, output in runs.items())
        raise UserError(f"several runs are on this machine. Choose one:{choices}")
    return Address.parse(next(iter(runs))) if runs else None
