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


def _folder() -> Path:
    return config_folder() / "runs" / socket.gethostname()  # homes are shared between a cluster's nodes


@contextmanager
def registered(address: Address, output: str) -> Iterator[None]:
    """An entry counts while it is locked, so a killed controller's does not."""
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
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                entry = json.load(file)
                runs[entry["address"]] = entry["output"]
    if len(runs) > 1:
        choices = "".join(f"\n  --controller {address}  for {output}" for address, output in runs.items())
        raise UserError(f"several runs are on this machine. Choose one:{choices}")
    return Address.parse(next(iter(runs))) if runs else None
