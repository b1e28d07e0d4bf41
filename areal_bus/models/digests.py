"""Hashing all of a model's bytes, and telling cheaply whether its files have been touched since."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from areal_bus.store.files import digest

Stamp = tuple[int, int, int, int]
_SETTLED_NS = 2 * 10**9  # a file system's clock may be this coarse
_known: dict[tuple[Path, Stamp], str] = {}


def stamp(path: Path) -> Stamp | None:
    """It changes when the file is written, replaced or removed."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def joint_digest(paths: Sequence[Path]) -> str:
    """A process reads each file once, unless it changes."""
    with ThreadPoolExecutor(4) as threads:
        return xxhash.xxh3_128_hexdigest(" ".join(threads.map(_digest, paths)).encode())


def _digest(path: Path) -> str:
    before = stamp(path)
    if before is None or time.time_ns() - before[-1] < _SETTLED_NS:  # another write could leave it the same
        return digest(path)
    if (path, before) not in _known:
        _known[path, before] = digest(path)
    return _known[path, before]
