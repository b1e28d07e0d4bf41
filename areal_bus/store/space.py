"""Telling a full disk from other failures. Each library has its own way to say so, and some have none."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from areal_bus.errors import Fatal, RunFailed, StartOver, UserError, first_cause

_WORDS = ("No space left on device", "Disk quota exceeded", "database or disk is full")
_NEXT_TO_NOTHING = 64 << 10


class DiskFull(Fatal):
    pass


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_about_space(first_cause(error), folder):
            raise DiskFull(
                f"the disk of {folder} is full. Free some space, and the same command resumes the run."
            ) from None
        raise


def _is_about_space(error: BaseException, folder: Path) -> bool:
    if isinstance(error, UserError | RunFailed | StartOver):
        return False
    if any(words in str(each) for words in _WORDS for each in (error, error.__context__)):
        return True
    with suppress(OSError):
        return shutil.disk_usage(folder).free < _NEXT_TO_NOTHING
    return False
