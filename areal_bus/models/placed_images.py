"""Where images lie in a sequence, and which of its tokens a forward pass computes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from areal_bus.images import Image, image_places
from areal_bus.records import ImageSpan


class PlacedImage(NamedTuple):
    digest: str
    places: NDArray[np.int64]  # of its placeholders, in the whole sequence
    image: Image | None = None  # None if it has yet to be read


class Segment(NamedTuple):
    """A sequence's tokens from `start` up to `end`. A pass's row of tokens is one segment after another."""

    images: Sequence[PlacedImage]  # all of the sequence's, because earlier ones may move its positions
    start: int
    end: int


def placed_in_ids(ids: Sequence[int]) -> list[PlacedImage]:
    return [PlacedImage(first.image.digest, np.array(own), first.image) for first, own in image_places(ids)]


def placed_by_spans(ids: NDArray[np.int32], spans: Sequence[ImageSpan]) -> list[PlacedImage]:
    """Spans that lie past the end of `ids` are left out."""
    return [
        PlacedImage(span.digest, span.start + np.flatnonzero(ids[span.start : span.end] == span.token))
        for span in spans
        if span.end <= ids.size
    ]
