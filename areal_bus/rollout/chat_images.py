"""From the markers of images in a chat's text to their ids.

A chat's own markers have a secret in place of the digest, so no row, tool or model can spell one. A template
gets each as a content part and writes a placeholder, for which the marker is put back. So the rendered text
still tells images apart, and only `encode` needs to know what the model's processor makes of them.
"""

import base64
import hashlib
import io
import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import PIL.Image
from jinja2 import TemplateError

from areal_bus.config.images import ImagesConfig
from areal_bus.data.prompts import Prompt
from areal_bus.errors import UserError
from areal_bus.images import MARKER, Image, ImageToken, split_at_markers
from areal_bus.models.image_processor import ImageProcessor
from areal_bus.models.source import has_an_image_processor
from areal_bus.store.image_files import FORMATS, checked_image
from areal_bus.store.image_values import image_bytes, unwrapped
from areal_bus.system.threads import SerialThread

READABLE = "[image]"  # for graders and people
ONLY_TEXT = "this model reads only text: its folder has no vision tower with an image processor"
_SECRET = secrets.token_bytes(16)
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
Part = dict[str, Any]


@dataclass(eq=False)
class ShownImage:
    """Its marker counts for as long as something holds it, such as the episode that shows it."""

    image: Image
    marker: str
    text: str = field(repr=False)  # what the processor writes for it
    tokens: list[int] = field(repr=False)  # of that text's ids, the ImageTokens

    @cached_property
    def url(self) -> str:
        with PIL.Image.open(io.BytesIO(self.image.data), formats=FORMATS) as opened:
            kind = opened.get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(self.image.data).decode()}"


class ChatImages:
    def __init__(self, model: Path, config: ImagesConfig) -> None:
        self._model, self.config = model, config
        self.are_read = has_an_image_processor(model)
        self._shown: WeakValueDictionary[str, ShownImage] = WeakValueDictionary()
        if config.processor:  # otherwise it waits for the first image, which may never come
            if not self.are_read:
                raise UserError(f"images.processor is set, but {ONLY_TEXT}. Unset it.")
            self._processor  # noqa: B018

    @cached_property
    def thread(self) -> SerialThread:
        """For `show` and `read`. They are slow, and would hold up the tokenizer's thread."""
        return SerialThread("images")

    @cached_property
    def _processor(self) -> ImageProcessor:
        if not self.are_read:
            raise UserError(f"the data has images, but {ONLY_TEXT}.")
        return ImageProcessor(self._model, self.config)

    def show(self, image: Image) -> ShownImage:
        """Raises BadImage."""
        if not (shown := self._shown.get(name := _secret_name(image))):
            tokens: list[int] = [one for one in self._processor.ids(image) if isinstance(one, ImageToken)]
            shown = ShownImage(image, _MARK + name, self._processor.text(image), tokens)
        return self._shown.setdefault(name, shown)

    def read(self, value: object) -> ShownImage:
        """As `show`, from any form of an image. Only a Path is read from disk, and no JSON holds one."""
        folder = Path.cwd() if isinstance(unwrapped(value), Path) else None
        data, _ = image_bytes(value, self.config.max_mb, folder, self.config.max_pixels)
        known = self._shown.get(_secret_name(Image.of(data)))
        return known or self.show(checked_image(data, self.config.max_mb, self.config.max_pixels))

    def split(self, text: str) -> list[str | ShownImage]:
        """Without empty texts."""
        pieces = enumerate(split_at_markers(text, self._shown))
        return [self._shown[piece] if index % 2 else piece for index, piece in pieces if piece]

    def within(self, text: str) -> list[ShownImage]:
        return [piece for piece in self.split(text) if isinstance(piece, ShownImage)] if _MARK in text else []

    def readable(self, text: str) -> str:
        return "".join(piece if isinstance(piece, str) else READABLE for piece in self.split(text))

    def content(self, text: str) -> str | list[Part]:
        """As Chat Completions has it: parts with data: URLs, unless it is all text."""
        return self._parts(text, lambda shown: {"type": "image_url", "image_url": {"url": shown.url}})

    def for_a_template(self, text: str) -> str | list[Part]:
        return self._parts(text, lambda _: {"type": "image"})

    def with_markers(self, rendered: str, images: Sequence[ShownImage]) -> str:
        """In place of the placeholders that a template has written. Raises TemplateError."""
        first, *others = rendered.split(self._processor.placeholder)
        self._require_as_many(len(others), len(images))
        return first + "".join(shown.marker + text for shown, text in zip(images, others, strict=True))

    def encode(self, escaped: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        """All is tokenised at once, as the processor does it. Raises TemplateError."""
        if not (images := self.within(escaped)):
            return encode_text(escaped)
        ids = encode_text("".join(one if isinstance(one, str) else one.text for one in self.split(escaped)))
        places = [place for place, token in enumerate(ids) if token == self._processor.token]
        tokens = [token for shown in images for token in shown.tokens]
        self._require_as_many(len(images) + len(places) - len(tokens), len(images))
        for place, token in zip(places, tokens, strict=True):
            ids[place] = token
        return ids

    def _parts(self, text: str, part: Callable[[ShownImage], Part]) -> str | list[Part]:
        if not self.within(text):
            return text
        return [
            {"type": "text", "text": one} if isinstance(one, str) else part(one) for one in self.split(text)
        ]

    def _require_as_many(self, places: int, images: int) -> None:
        placeholder = self._processor.placeholder
        if places < images:
            raise TemplateError(f"it would leave out an image: it writes {places} {placeholder} for {images}")
        if places > images:
            raise TemplateError(
                f"the prompt has {places} {placeholder} for {images} image{'s' * (images > 1)}. Remove that "
                "token from the prompt's own text or settings, and write <image> where an image goes"
            )


def with_shown_images(prompt_json: str, images: Iterable[ShownImage]) -> str:
    """A task's prompt with the chat's own markers. They are as long, so `from_settings` still holds."""
    return _replaced(prompt_json, {shown.image.marker: shown.marker for shown in images})


def with_readable_images(prompt_json: str, digests: Iterable[str]) -> str:
    return _replaced(prompt_json, {_MARK + digest: READABLE for digest in digests})


def _replaced(prompt_json: str, markers: dict[str, str]) -> str:
    if not markers:
        return prompt_json
    text = json.dumps(json.loads(prompt_json), ensure_ascii=False)
    for marker, replacement in markers.items():
        text = text.replace(marker, replacement)
    return Prompt.from_json(text).as_json()


def without_image_tokens(ids: Sequence[int]) -> list[list[int]]:
    """The ids before, between and after the images. An image includes the breaks between its rows."""
    runs: list[list[int]] = [[]]
    for token in ids:
        if not isinstance(token, ImageToken):
            runs[-1].append(token)
        elif token.index:
            runs[-1].clear()
        else:
            runs.append([])
    return runs


def is_a_marker(text: str) -> bool:
    return bool(MARKER.fullmatch(text))


def _secret_name(image: Image) -> str:
    return hashlib.blake2b(image.digest.encode(), key=_SECRET, digest_size=16).hexdigest()
