"""How a worker with no address finds a controller of the same user on the same machine."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from areal_bus.bus.keys import config_folder
from areal_bus.bus.sockets import Address
from areal_bus.errors import UserError
from areal_bus.store.owned import owned, owner_is_alive


def _folder() -> Path:
    return config_folder() / "runs" / socket.gethostname()  # homes are shared between a cluster's nodes


@contextmanager
def registered(address: Address, output: str) -> Iterator[None]:
    """An entry is valid only while its process lives, so a killed controller's entry is ignored."""
    path = _folder() / f"{os.getpid()}-{address.port}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # with a read-only home, workers need --controller
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(owned(path, address=str(address), output=output))
        yield


def local_controller() -> Address | None:
    runs = {}
    for path in _folder().glob("*.json"):
        with suppress(FileNotFoundError):
            if alive := owner_is_alive(path):
                entry = json.loads(path.read_text())
                runs[entry["address"]] = entry["output"]
            elif alive is False:
                path.unlink()
    if len(runs) > 1:
        choices = "".join(f"\n  --controller {address}  for {output}" for address, output in runs.items())
        raise UserError(f"several runs are on this machine. Choose one:{choices}")
    return Address.parse(next(iter(runs))) if runs else None
