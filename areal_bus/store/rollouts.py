"""A step's rollouts on disk: a header, then one msgpack map per group. The trained ones are its batch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgpack

from areal_bus.errors import RunFailed
from areal_bus.records import Group, Rollout
from areal_bus.store.files import atomic_path
from areal_bus.store.folder import require_format

FORMAT = 1


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    listed = list(rollouts)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(msgpack.packb({"format": FORMAT, "groups": len(listed)}))
        file.writelines(msgpack.packb(rollout.model_dump()) for rollout in listed)


def read_rollouts(path: Path) -> Iterator[Rollout]:
    with path.open("rb") as file:
        stream = msgpack.Unpacker(file)
        try:
            header = stream.unpack()
            require_format(header["format"], FORMAT, path)
            for _ in range(header["groups"]):
                yield Rollout.model_validate(stream.unpack())
        except (msgpack.OutOfData, ValueError, KeyError, TypeError):
            raise RunFailed(f"{path} is damaged or cut short.") from None


def read_batch(path: Path) -> list[Group]:
    return [rollout.group for rollout in read_rollouts(path) if rollout.fate == "trained"]
