"""Files that stand for a live process, so that others can clear up after one that was killed."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from areal_bus.store.flock import is_locked, try_to_lock
from areal_bus.system.identity import ProcessIdentity


@contextmanager
def owned(path: Path, **fields: str) -> Iterator[None]:
    """A JSON file with `fields` and this process's identity, which exists for the length of the block."""
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        try_to_lock(file)
        json.dump({**fields, "owner": ProcessIdentity.of(os.getpid()).model_dump()}, file)
        file.flush()
        partial.rename(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def owner_is_alive(path: Path) -> bool | None:
    """None if that cannot be told from here, as for a process of another node."""
    if locked := is_locked(path):
        return True
    try:
        owner = ProcessIdentity.model_validate(json.loads(path.read_bytes())["owner"])
    except (ValueError, KeyError, TypeError):  # the first release names no owner
        return locked
    except OSError:
        return None
    if (alive := owner.is_alive()) is not None:
        return alive
    # On its own host a free lock is proof, even after a reboot or from another container.
    return locked if owner.host == socket.gethostname() else None
