"""A step's rollouts on disk: a header, then one msgpack map per group. The trained ones are its batch."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgpack
import xxhash

from areal_bus.records import Fate, Group, Record, Rollout
from areal_bus.store.damage import Damaged
from areal_bus.store.files import atomic_path
from areal_bus.store.folder import require_format

FORMAT = 2
_SYNC_BYTES = 16 << 20  # the ledger's commits wait for whatever the disk has been given, so give it little
_UNREADABLE = (msgpack.OutOfData, msgpack.BufferFull, ValueError, KeyError, TypeError)
R = TypeVar("R", bound=Record)


def pack_rollout(lease: str, row: int, epoch: int, fate: Fate, group: bytes) -> tuple[bytes, bytes]:
    """In two pieces, so that a group which is packed already need not be copied."""
    fields = {"lease": lease, "row": row, "epoch": epoch, "fate": fate, "group": None}
    return msgpack.packb(fields).removesuffix(msgpack.packb(None)), group


def write_packed(path: Path, count: int, rollouts: Iterable[Iterable[bytes]]) -> str:
    """Returns the checksum, which covers all that follows the header."""
    hasher, synced = xxhash.xxh3_128(), 0

    def header() -> bytes:
        return bytes(msgpack.packb({"format": FORMAT, "groups": count, "checksum": hasher.hexdigest()}))

    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(header())
        for pieces in rollouts:
            for piece in pieces:
                hasher.update(piece)
                file.write(piece)
            if file.tell() > synced + _SYNC_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()
        file.seek(0)
        file.write(header())
    return hasher.hexdigest()


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    packed = [[msgpack.packb(rollout.model_dump())] for rollout in rollouts]
    write_packed(path, len(packed), packed)


def read_rollouts(path: Path, checksum: str | None = None) -> Iterator[Rollout]:
    return read_packed(Rollout, path, checksum)


def read_packed(kind: type[R], path: Path, checksum: str | None = None) -> Iterator[R]:
    """The whole file is verified before the first is returned."""
    with path.open("rb") as file:
        try:
            header = _verified_header(file, path, checksum)
            stream = msgpack.Unpacker(file)
            for _ in range(header["groups"]):
                yield kind.model_validate(stream.unpack())
            if stream.read_bytes(1):
                raise Damaged(path, "is damaged")
        except _UNREADABLE:
            raise Damaged(path, "is damaged or cut short") from None


def read_batch(path: Path) -> list[Group]:
    try:
        return [rollout.group for rollout in read_rollouts(path) if rollout.fate == "trained"]
    except FileNotFoundError:
        raise Damaged(path, "is missing") from None


def _verified_header(file: BinaryIO, path: Path, checksum: str | None) -> dict[str, Any]:
    stream = msgpack.Unpacker(file, read_size=256)
    header: dict[str, Any] = stream.unpack()
    if checksum and (header["format"], header["checksum"]) != (FORMAT, checksum):
        raise Damaged(path, "is not the batch that the ledger records")
    require_format(header["format"], FORMAT, path)
    if header["format"] != 1:  # which has no checksum
        file.seek(stream.tell())
        hasher = xxhash.xxh3_128()
        while block := file.read(1 << 22):
            hasher.update(block)
        if hasher.hexdigest() != header["checksum"]:
            raise Damaged(path, "is damaged or cut short")
    file.seek(stream.tell())
    return header
