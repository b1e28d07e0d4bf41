"""Finding the images in what a tool returns, a workflow tells or an environment shows."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
from pydantic import BaseModel

from areal_bus.store.image_files import SUFFIXES, starts_like_an_image
from areal_bus.store.image_values import is_image_part, is_inline, unwrapped

_TEXT_STARTS = ("data:image/png", "data:image/jp", "data:image/webp", "data:image/gif", "iVBORw0KGgo", "/9j/")
_MOST_DEPTH = 8
PYTHON_IMAGES = (PIL.Image.Image, bytes, bytearray, Path)


class ImageForms(NamedTuple):
    """What counts as an image, beside a Pillow image, an image file's bytes and a content part with data."""

    paths: bool = False  # a Path with an image's suffix, alone or in a list with text. Others are listings.
    texts: bool = False  # a data: URL, or a PNG or JPEG file in base64

    def replaced(self, value: Any, replacement: Callable[[Any], Any], depth: int = 0) -> Any:
        """A copy of the value, with `replacement` called for each of its images in order."""
        if self._is_an_image(value) or (not depth and self._is_an_images_path(value)):
            return replacement(value)
        if depth == _MOST_DEPTH:
            return value
        if isinstance(value, list | tuple):
            beside_text = not depth and any(isinstance(item, str) for item in value)
            return [
                self.replaced(item, replacement, 0 if beside_text and isinstance(item, Path) else depth + 1)
                for item in value
            ]
        if isinstance(value, BaseModel):
            value = {name: item for name, item in value if item is not None}
            return self.replaced(value, replacement, depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: self.replaced(item, replacement, depth + 1) for key, item in value.items()}
        return value

    def _is_an_image(self, value: Any) -> bool:
        if isinstance(value, str):
            return self.texts and value.startswith(_TEXT_STARTS) and is_inline(value)
        if isinstance(value, bytes | bytearray):
            return starts_like_an_image(value)
        if isinstance(value, dict) and isinstance(value.get("type"), str) and is_image_part(value):
            held = unwrapped(value)  # a search's result may have this type too, with an address
            return is_inline(held) if isinstance(held, str) else isinstance(held, PYTHON_IMAGES)
        return isinstance(value, PIL.Image.Image)

    def _is_an_images_path(self, value: Any) -> bool:
        return self.paths and isinstance(value, Path) and value.suffix.lower() in SUFFIXES
