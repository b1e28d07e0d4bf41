"""The sequences that the model must read to score an answer's sampled tokens, and what they share."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from areal_bus.models.pack import Fork
from areal_bus.models.placed_images import PlacedImage, placed_by_spans
from areal_bus.models.routes import Routed, routed_by_path
from areal_bus.records import NOT_SAMPLED, Answer, ImageSpan


class ScoredPath(NamedTuple):
    """A path of an answer's tree, with the sampled tokens that no earlier path holds."""

    ids: NDArray[np.int32]  # up to the last of those tokens, which predicts nothing and is not fed in
    context: int  # how many ids come before the first of them
    scored: slice  # from the first of them to the last, as a part of the answer's arrays
    images: Sequence[PlacedImage] = ()  # in `ids`
    routed: Routed | None = None  # if the answer holds the experts that were chosen for it


def scored_paths(
    answer: Answer, prompt_ids: NDArray[np.int32], prompt_images: Sequence[ImageSpan] = ()
) -> list[ScoredPath]:
    found, versions = [], answer.versions
    routes = routed_by_path(answer, prompt_ids.size)
    for path, routed in zip(answer.paths(prompt_ids, prompt_images), routes, strict=True):
        sampled = versions[path.own] != NOT_SAMPLED
        if not sampled.any():
            continue
        first, end = int(sampled.argmax()), sampled.size - int(sampled[::-1].argmax())
        if not path.shared + first:
            raise ValueError("a path starts with a sampled token, which nothing predicts")
        scored = slice(path.own.start + first, path.own.start + end)
        ids = path.ids[: path.shared + end - 1]
        found.append(ScoredPath(ids, path.shared + first, scored, placed_by_spans(ids, path.images), routed))
    return found


class SharedPrefixes:
    """Paths that go through the model together. They share by ids and images, even across answers.

    Only a context is shared, so a micro-batch scores hardly more tokens than it holds, even of equal answers.
    """

    def __init__(self) -> None:
        self._sorted: list[tuple[bytes, int]] = []  # so that the closest path is one of two neighbours
        self._image_numbers: dict[str, int] = {}

    def add(self, path: ScoredPath) -> Fork:
        keys = self._keys(path)
        entry = (keys.tobytes(), len(self._sorted))
        place, context = bisect(self._sorted, entry), keys[: path.context]
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        shared, parent = max(
            (
                (_common_length(context, np.frombuffer(raw, context.dtype)), index)
                for raw, index in neighbours
            ),
            default=(0, 0),
        )
        self._sorted.insert(place, entry)
        return Fork(parent, shared, path.ids[shared:])

    def _keys(self, path: ScoredPath) -> NDArray[np.int64]:
        """Its ids, with a negative number for each image in place of the placeholder that all images have."""
        keys = path.ids.astype(np.int64)
        if path.routed:  # equal tokens that are replayed through other experts are not the same
            keys[path.routed.places] += path.routed.fingerprints << 32
        for image in path.images:
            keys[image.places] = self._image_numbers.setdefault(image.digest, -1 - len(self._image_numbers))
        return keys


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(first.size, second.size)
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
