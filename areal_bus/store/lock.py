"""The lock that keeps a second controller out of a run folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from areal_bus.errors import UserError
from areal_bus.store.files import is_locked


class RunLock:
    def __init__(self, path: Path) -> None:
        self.path = path

    def is_held(self) -> bool:
        return is_locked(self.path)

    def require_free(self) -> None:
        if self.is_held():
            raise UserError(
                f"{self.path.parent} has a running controller. "
                "Stop it with `areal-bus stop`, or set another output."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.path.open("a") as file:
            while True:
                self.require_free()
                with suppress(BlockingIOError):  # a `status` command holds the lock for an instant
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
            yield

    def require_ours(self) -> None:
        """The holder calls this before it changes the folder."""
