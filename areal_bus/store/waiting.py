"""Groups that no batch holds yet, end to end in numbered files. The ledger says where each lies."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgpack
import xxhash

from areal_bus.records import Group
from areal_bus.store.damage import MISSING, Damaged
from areal_bus.store.files import sync
from areal_bus.store.folder import RunFolder


class Place(NamedTuple):
    file: int
    offset: int
    size: int
    checksum: str


def pack_group(group: Group) -> bytes:
    return bytes(msgpack.packb(group.model_dump()))


class WaitingGroups:
    """Blocking, and for one thread. Appends go inside `transact`, and are on disk when it returns."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._number = max(folder.numbered("waiting"), default=0)
        self._file: BinaryIO | None = None

    def transact(self, changes: Iterable[Callable[[], object]]) -> None:
        for change in changes:
            change()
        self._sync()

    def append(self, body: bytes) -> Place:
        if not self._file:
            self._number += 1
            path = self._folder.waiting(self._number)
            path.parent.mkdir(exist_ok=True)
            self._file = path.open("xb")
            sync(path.parent)
            sync(self._folder.path)
        place = Place(self._number, self._file.tell(), len(body), xxhash.xxh3_128_hexdigest(body))
        self._file.write(body)
        return place

    def end_file(self) -> None:
        """Later groups go to a new file, so that this one can be deleted once its groups are in batches."""
        self._sync()
        if self._file:
            self._file.close()
        self._file = None

    def _sync(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())


def read_waiting(folder: RunFolder, place: Place) -> bytes:
    path: Path = folder.waiting(place.file)
    try:
        with path.open("rb", buffering=0) as file:
            body = os.pread(file.fileno(), place.size, place.offset)
    except FileNotFoundError:
        raise Damaged(path, MISSING) from None
    if xxhash.xxh3_128_hexdigest(body) != place.checksum:
        raise Damaged(path)
    return body
