"""images/ in a run folder: a file for each image that a stored group refers to, named by its digest."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from areal_bus.images import Image
from areal_bus.store.damage import MISSING, Damaged
from areal_bus.store.files import leftover_of, move_into_place, sync
from areal_bus.store.folder import RunFolder

_NAME = re.compile(r"[0-9a-f]{32}")
_PACKED_SPAN = re.compile(rb"\xa6digest\xd9\x20([0-9a-f]{32})")  # how msgpack writes an ImageSpan's digest
_BLOCK, _OVERLAP = 1 << 22, 64


def read_image(folder: RunFolder, digest: str) -> Image:
    """Raises Damaged."""
    try:
        image = Image.of(folder.image(digest).read_bytes())
    except FileNotFoundError:
        raise Damaged(folder.image(digest), MISSING) from None
    except IsADirectoryError:
        raise Damaged(folder.image(digest), "is a folder, and should be a file") from None
    if image.digest != digest:
        raise Damaged(folder.image(digest))
    return image


def sound_image(folder: RunFolder, digest: str) -> Image | None:
    with suppress(Damaged):
        return read_image(folder, digest)
    return None


def write_image(folder: RunFolder, image: Image) -> None:
    """As `atomic_path` would, but without listing a folder that may hold a million files."""
    path = folder.image(image.digest)
    if not path.parent.is_dir():
        path.parent.mkdir(exist_ok=True)
        sync(folder.path)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    partial.write_bytes(image.data)
    sync(partial)
    move_into_place(partial, path)


def image_files(folder: RunFolder) -> Iterator[tuple[str, Path]]:
    """Each with its digest, and also those that a killed process left half written."""
    for path in list(folder.image("any").parent.glob("*")):
        if _NAME.fullmatch(digest := leftover_of(path) or path.name):
            yield digest, path


def files_of_groups(folder: RunFolder) -> Iterator[Path]:
    """Waiting groups come first: one that moves to a batch meanwhile is then found there."""
    yield from folder.numbered("waiting").values()
    yield from folder.numbered("rollouts").values()
    for step in folder.numbered("evaluations"):
        yield from folder.evaluation_files(step)


def digests_in(path: Path) -> set[str]:
    """The images that the groups in a file refer to. Searching its bytes is far quicker than unpacking it."""
    found: set[str] = set()
    with suppress(FileNotFoundError), path.open("rb") as file:
        text = b""
        while block := file.read(_BLOCK):
            text = text[-_OVERLAP:] + block
            found |= digests_in_packed(text)
    return found


def digests_in_packed(groups: bytes) -> set[str]:
    return {digest.decode() for digest in _PACKED_SPAN.findall(groups)}


def verify_images(folder: RunFolder, digests: set[str]) -> None:
    for digest in sorted(digests):
        read_image(folder, digest)
