"""Writing, removing and checking files. A crash leaves either the old contents or the new."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

_LEFTOVER = re.compile(r"\.(.+)\.\w+\.(partial|removed)")


def digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name for a file or folder, which replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(".*"):
        if leftover_of(other) == path.name:
            remove(other)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        move_into_place(partial, path)
    finally:
        remove(partial)


def leftover_of(path: Path) -> str | None:
    """If a killed process left this half written or half removed, the name that it stood for."""
    return found[1] if (found := _LEFTOVER.fullmatch(path.name)) else None


def write_atomically(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(text.encode())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    with atomic_path(path) as partial:
        partial.mkdir()
        yield partial


def move_into_place(complete: Path, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    if complete.is_dir():
        remove(path)  # a rename replaces only a file
    complete.replace(path)
    sync(path.parent)


def remove(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.startswith("."):
        shutil.rmtree(path, ignore_errors=True)
    else:  # hidden first, so that no reader finds a half-deleted folder
        remove(path.rename(path.with_name(f".{path.name}.{os.urandom(4).hex()}.removed")))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
