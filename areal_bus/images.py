"""An image, and how text and token ids refer to one. Decoding it is left to `store/image_files.py`.

An image is known by the *digest* of its file's bytes. In text it is a *marker*: one character and then its
digest. So it goes wherever text goes, through prompts, messages and tools' results. In a list of ids it is
a run of `ImageToken`s, and in a record an `ImageSpan`.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from areal_bus.records import ImageSpan

MARKER = re.compile("\ufffc([0-9a-f]{32})")  # Unicode's object replacement character


@dataclass(frozen=True)
class Image:
    digest: str
    data: bytes = field(compare=False, repr=False)  # of its file

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).hexdigest()[:32], data)

    @property
    def marker(self) -> str:
        return f"\ufffc{self.digest}"


class ImageStore(Protocol):
    """Where a process that plays episodes gets its tasks' images, and leaves those that episodes add."""

    async def get(self, digest: str) -> Image: ...

    async def put(self, image: Image) -> None:
        """Once it returns, a record may refer to the image."""


def label_of(digest: str) -> str:
    """What people are shown in place of an image."""
    return f"[image {digest}]"


def labelled(text: str) -> str:
    return MARKER.sub(lambda marker: label_of(marker[1]), text)


def split_at_markers(text: str, digests: Collection[str]) -> list[str]:
    """Text, a digest, text, and so on. What only looks like a marker, with another digest, stays text."""
    parts, start = [], 0
    for found in MARKER.finditer(text):
        if found[1] in digests:
            parts += [text[start : found.start()], found[1]]
            start = found.end()
    return [*parts, text[start:]]


class ImageToken(int):
    """The id of the model's image placeholder, which also knows the image that it stands for.

    All images have the same ids. This equals only the same place in the same image, so code that finds
    shared prefixes by comparing ids never takes one image for another, or for a placeholder that was sampled.
    """

    image: Image
    index: int  # among the image's placeholders

    def __new__(cls, token: int, image: Image, index: int) -> Self:
        self = super().__new__(cls, token)
        self.image, self.index = image, index
        return self

    def __getnewargs__(self) -> tuple[int, Image, int]:  # type: ignore[override]
        return int(self), self.image, self.index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and (self.index, self.image) == (other.index, other.image)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return _rank(self) < _rank(other)

    def __gt__(self, other: int) -> bool:
        return _rank(self) > _rank(other)

    def __hash__(self) -> int:
        return hash((self.image.digest, self.index))


def _rank(token: int) -> tuple[int, str, int]:
    """So that sorting puts sequences with the same image side by side."""
    return (int(token), token.image.digest, token.index) if isinstance(token, ImageToken) else (token, "", 0)


def images_in(ids: Iterable[int]) -> list[Image]:
    """In order, and as often as each is shown."""
    return [token.image for token in ids if isinstance(token, ImageToken) and not token.index]


def image_places(ids: Sequence[int]) -> list[tuple[ImageToken, list[int]]]:
    """Each image's first token, and the places of all of its tokens. `ids` must not begin within an image."""
    found: list[tuple[ImageToken, list[int]]] = []
    for place, token in enumerate(ids):
        if isinstance(token, ImageToken):
            if not token.index:
                found.append((token, []))
            found[-1][1].append(place)
    return found


def image_spans(ids: Sequence[int]) -> list[ImageSpan]:
    return [
        ImageSpan(digest=first.image.digest, token=int(first), start=places[0], end=places[-1] + 1)
        for first, places in image_places(ids)
    ]
