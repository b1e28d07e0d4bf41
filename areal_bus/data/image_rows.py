"""Taking the images out of a row as it is read. Each is checked, and leaves its marker in its place."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from areal_bus.config.schema import Config
from areal_bus.data.columns import PROMPT_KEYS, lookup, plain_name, quoted, structured
from areal_bus.data.demonstrations import RESPONSE_KEYS
from areal_bus.data.image_library import ImageLibrary
from areal_bus.data.image_places import image_columns
from areal_bus.data.messages import NO_IMAGES, PLACEHOLDER
from areal_bus.data.parts import is_media, media_items
from areal_bus.data.references import BadRow
from areal_bus.images import Image
from areal_bus.store.decoded_images import DecodedImages
from areal_bus.store.image_files import BadImage
from areal_bus.store.image_values import (
    MissingImage,
    image_bytes,
    is_address,
    is_image_part,
    is_inline,
    unwrapped,
)
from areal_bus.system.encoding import to_system

Columns = dict[str, Any]
_HAS_A_TYPE = re.compile(r"""["'](?:image|images|image_url|input_image)["']""")


class ImageTaker:
    def __init__(self, config: Config, library: ImageLibrary, are_read: Callable[[], bool]) -> None:
        """`are_read` is asked only for a row with images. If not, it stays whole, and is refused later."""
        self._data, self._limits = config.data, config.images
        self._library, self._are_read = library, are_read
        self._decoded = DecodedImages()
        self._keys = lru_cache(maxsize=64)(self._find_keys)
        self._image_keys: set[str] = set()  # that have held an image

    def without_images(self, row: Columns, folder: Path) -> Columns:
        """The row itself if it has none. `folder` is that of its file. Raises BadRow."""
        folder = Path(to_system(self._data.image_folder)) if self._data.image_folder else folder
        image_keys, chat_keys = self._keys(tuple(row))
        given = [key for key in image_keys if self._holds_images(key, row[key], folder)]
        self._image_keys.update(given)
        chats = [key for key in chat_keys if _has_image_parts(row[key])]
        if not (given or chats):
            return row
        if not self._are_read():
            if self._data.image_key:
                raise BadRow(f"it has {quoted(given + chats)}, and {NO_IMAGES}.")
            return row
        taken = {key: self._column(row[key], key, folder) for key in given}
        taken |= {key: self._chat(structured(row[key]), key, folder, bool(given)) for key in chats}
        return {key: taken[key] if key in taken else _without_bytes(value) for key, value in row.items()}

    def _find_keys(self, keys: tuple[str, ...]) -> tuple[list[str], list[str]]:
        data, row = self._data, dict.fromkeys(keys, 1)
        names = [data.prompt_key] if data.prompt_key else PROMPT_KEYS
        names = [*names, *([data.response_key] if data.response_key else RESPONSE_KEYS)]
        chats = dict.fromkeys(lookup(row, name)[0] for name in names)
        kept_out = set(map(plain_name, data.not_in_prompt))
        images = [key for key in image_columns(keys, data.image_key) if plain_name(key) not in kept_out]
        return images, [key for key in chats if key in row]

    def _holds_images(self, key: str, value: Any, folder: Path) -> bool:
        """An "image" may be a container's, unless data.image_key names it or an earlier row's was not."""
        if not (items := media_items(value)):
            return False
        is_certain = bool(self._data.image_key) or key in self._image_keys
        return is_certain or any(_looks_like_an_image(item, folder) for item in items)

    def _column(self, value: Any, key: str, folder: Path) -> str | list[str]:
        items = media_items(value)
        if not isinstance(structured(value), list):
            return self._take(items[0], f'the image in "{key}"', folder)
        return [self._take(item, f'image {n} of "{key}"', folder) for n, item in enumerate(items, 1)]

    def _chat(self, chat: list[Any], key: str, folder: Path, has_a_column: bool) -> list[Any]:
        def part(given: Any) -> Any:
            if not is_image_part(given):
                return given
            if unwrapped(given) is not None:
                return {"type": "image", "image": self._take(given, f'an image in "{key}"', folder)}
            if not has_a_column:
                raise BadRow(
                    f'"{key}" has a part of type "{given["type"]}" that holds no image, and the row has no '
                    '"image" or "images". Name that column in data.image_key.'
                )
            return {"type": "image", "image": PLACEHOLDER}

        def with_its_text(given: Any) -> list[Any]:
            has_both = is_image_part(given) and given.get("text")
            return [part(given), {"type": "text", "text": given["text"]}] if has_both else [part(given)]

        def turn(given: Any) -> list[Any]:
            if not isinstance(given, dict) or is_image_part(given):
                return with_its_text(given)
            if not (parts := _parts(given)):
                return [given]
            others = {name: value for name, value in given.items() if name not in ("images", "value")}
            return [others | {"content": [one for given in parts for one in with_its_text(given)]}]

        return [one for given in chat for one in turn(given)]

    def _take(self, value: Any, name: str, folder: Path) -> str:
        max_mb, max_pixels = self._limits.max_mb, self._limits.max_pixels
        try:
            data, path = image_bytes(value, max_mb, folder, max_pixels)
            image = Image.of(data)
            if image.digest not in self._library:
                self._decoded.check(image, max_mb, max_pixels)
                self._library.add(image, path)
        except MissingImage as error:
            raise BadRow(
                f"{name} {error}. If paths start elsewhere, set data.image_folder. If another column holds "
                "the images, set data.image_key."
            ) from None
        except BadImage as error:
            raise BadRow(f"{name}{_called(value, error)} {error}.") from None
        return image.marker


def _called(value: Any, error: BadImage) -> str:
    """The image's path or address, unless the error has it."""
    text = unwrapped(value)
    is_a_name = isinstance(text, str) and len(text) < 200 and not is_inline(text)
    return f" ({text})" if is_a_name and (is_address(text) or Path(text).name not in str(error)) else ""


def _looks_like_an_image(item: Any, folder: Path) -> bool:
    if not isinstance(item, str):
        return not isinstance(item, int | float)
    if is_media(item) or is_inline(item) or item.startswith(("http://", "https://", "file://")):
        return True
    with suppress(OSError, ValueError):
        return (folder / item.strip()).is_file()
    return False


def _parts(message: Columns) -> list[Any]:
    """Empty for a message of plain text. Ollama lists the images beside the content."""
    content = message.get("content", message.get("value"))
    if not (message.get("images") or isinstance(content, list | dict)):
        return []
    beside = [{"type": "image", "image": image} for image in media_items(message.get("images"))]
    return beside + (content if isinstance(content, list) else [content] if content else [])


def _has_image_parts(chat: Any) -> bool:
    if type(chat) is str:
        chat = structured(chat) if chat.startswith("[") and _HAS_A_TYPE.search(chat) else None
    return type(chat) is list and any(
        type(turn) is dict and (is_image_part(turn) or any(map(is_image_part, _parts(turn)))) for turn in chat
    )


def _without_bytes(value: Any) -> Any:
    """Of the other columns, such as a mask. JSON has no bytes, so they would fill memory as text."""
    if isinstance(value, bytes):
        return None
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    return value
