"""Recognising a full disk. Libraries report it in different words, and some do not name it at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from areal_bus.errors import EndsTheRun, RunFailed, StartOver, UserError, first_cause

_MESSAGES = ("No space left on device", "Disk quota exceeded", "database or disk is full")
_MIN_FREE_BYTES = 64 << 10


class DiskFull(EndsTheRun):
    pass


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(first_cause(error), folder):
            raise DiskFull(
                f"the disk of {folder} is full. Free some space, and the same command resumes the run."
            ) from None
        raise


def is_disk_full(error: BaseException, folder: Path) -> bool:
    if isinstance(error, UserError | RunFailed | StartOver):
        return False
    if any(message in f"{error}\n{error.__context__}" for message in _MESSAGES):
        return True
    with suppress(OSError):
        return shutil.disk_usage(folder).free < _MIN_FREE_BYTES
    return False
