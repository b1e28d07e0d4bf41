"""Pictures of four circles, and a question that only the picture answers."""

import io
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

SIZES = {"train": 1000, "test": 64}
QUESTION = "What color is the leftmost circle?"
COLORS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (240, 210, 30)}
_SIDE = 256


def pictures(split: str, count: int | None = None) -> Iterator[dict[str, Any]]:
    """References take turns, and each picture has every color, so a blind guess is right once in four."""
    rng = random.Random(f"pictures/{split}")
    for row in range(SIZES[split] if count is None else count):
        leftmost = list(COLORS)[row % len(COLORS)]
        others = rng.sample([color for color in COLORS if color != leftmost], len(COLORS) - 1)
        yield {"question": QUESTION, "image": {"bytes": _drawn([leftmost, *others], rng)}, "answer": leftmost}


def _drawn(colors: list[str], rng: random.Random) -> bytes:
    """A PNG file, with the colors from left to right. Each circle has a column of its own."""
    picture, width = Image.new("RGB", (_SIDE, _SIDE), "white"), _SIDE // len(colors)
    for column, color in enumerate(colors):
        radius = rng.randint(14, 26)
        left = column * width + rng.randint(2, width - 2 * radius - 2)
        top = rng.randint(2, _SIDE - 2 * radius - 2)
        ImageDraw.Draw(picture).ellipse((left, top, left + 2 * radius, top + 2 * radius), COLORS[color])
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
