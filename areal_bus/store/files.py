"""Writing so that a crash leaves either the old or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import xxhash


def digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only when it is whole."""
    partial = _partial(path)
    try:
        partial.mkdir()
        yield partial
        for written in (*partial.rglob("*"), partial):
            _sync(written)
        move_into_place(partial, path)
    finally:
        remove(partial)


def move_into_place(whole: Path, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    remove(path)
    whole.rename(path)
    _sync(path.parent)


def remove(path: Path) -> None:
    if path.is_dir() and not path.name.startswith("."):
        # Renamed first, so that no reader takes a half-deleted folder for a whole one.
        path = path.rename(path.with_name(f".{path.name}.{os.urandom(4).hex()}.removed"))
    _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _partial(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".{path.name}.*"):  # from a writer that was killed
        _delete(leftover)
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
