"""`flock` as a hint. A cluster's file system may keep locks local to each node, or have none."""

import fcntl
import tempfile
from pathlib import Path
from typing import IO, Any


def try_to_lock(file: IO[Any]) -> bool:
    """False only if another process has a lock on the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # ENOSYS, ENOLCK and EOPNOTSUPP mean that there are no locks
        return not isinstance(error, BlockingIOError)
    return True


def has_record_locks(folder: Path) -> bool:
    """Whether its file system has the other kind of lock, which SQLite uses."""
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def is_locked(path: Path) -> bool | None:
    """Whether we can see an exclusive lock on it. None if its file system has no locks."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return None
    return False
