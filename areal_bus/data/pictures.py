"""Pictures of circles to count. Every task has the same words, so only its picture tells the number."""

import io
import math
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

SIZES = {"train": 1200, "test": 60}
QUESTION = "How many circles are there?"
COUNTS = range(3, 9)
SIDE = 256  # pixels
_COLORS = ("crimson", "seagreen", "royalblue", "darkorange", "purple")
_GAP = 8  # the least between two circles, and around them


def pictures(split: str, rows: int | None = None) -> Iterator[dict[str, Any]]:
    """The references take turns, so any blind guess is right once in six."""
    rng = random.Random(f"pictures/{split}")
    for row in range(SIZES[split] if rows is None else rows):
        count = COUNTS[row % len(COUNTS)]
        yield {"question": QUESTION, "image": {"bytes": _drawn(count, rng)}, "answer": str(count)}


def _drawn(count: int, rng: random.Random) -> bytes:
    """A PNG file."""
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    circles: list[tuple[int, int, int]] = []
    while len(circles) < count:
        radius = rng.randint(13, 21)
        x, y = (rng.randint(radius + _GAP, SIDE - radius - _GAP) for _ in range(2))
        if all(math.dist((x, y), centre) > radius + other + _GAP for *centre, other in circles):
            circles.append((x, y, radius))
            box = (x - radius, y - radius, x + radius, y + radius)
            ImageDraw.Draw(picture).ellipse(box, rng.choice(_COLORS))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
