"""From the forms in which rows, tools and requests give an image, to the image. No address is fetched."""

import base64
import io
import os
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import PIL.Image

from areal_bus.images import Image
from areal_bus.store.image_files import BadImage, checked_image, require_a_small_file

_PART_TYPES = ("image", "image_url", "input_image")
# Where Hugging Face, OpenAI, Anthropic, MCP and transformers put the image. Its bytes come before its name.
_HOLDERS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]{1,15}://", re.IGNORECASE)
_STARTS_IN_BASE64 = re.compile(r"(?:iVBORw|/9j/|UklGR|R0lGOD|Qk[0-3]|SUkqA|TU0AK)[\w+/\s=-]{30,}", re.ASCII)
_LONGEST_PATH = 1000


def is_image_part(part: Any) -> bool:
    """Whether this part of a message's content is an image. It may leave the image itself to a column."""
    if not isinstance(part, dict):
        return False
    return part["type"] in _PART_TYPES if part.get("type") else bool(part.get("image"))


def unwrapped(value: Any) -> Any:
    """The bytes or the text inside a content part or a {bytes, path} record. None if there are none."""
    while isinstance(value, dict):
        held = (value.get(name) for name in _HOLDERS)
        value = next((inner for inner in held if inner is not None and inner != ""), None)
    return value


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text))


def is_inline(text: str) -> bool:
    """Whether the text is the image itself: a data: URL, or base64."""
    return text[:5].lower() == "data:" or bool(_STARTS_IN_BASE64.fullmatch(text))


def image_of(value: Any, max_mb: float, max_pixels: int) -> Image:
    """Of a content part, a record, bytes, base64, a data: URL or a Pillow image. It reads no file."""
    return checked_image(image_bytes(value, max_mb, None)[0], max_mb, max_pixels)


def image_bytes(value: Any, max_mb: float, folder: Path | None) -> tuple[bytes, Path | None]:
    """They are not checked yet. Only with a `folder` to start from is a path read, and then returned too."""
    value = unwrapped(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value), None
    if isinstance(value, PIL.Image.Image):
        return _as_png(value), None
    if not isinstance(value, str | Path):
        raise BadImage("holds no data" if value is None else f"is of the type {type(value).__name__}")
    text = str(value).strip()
    if is_inline(text):
        return _from_base64(text, max_mb), None
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif is_address(text):
        way_out = "Download it, and give its path" if folder else "Send the image itself, as a data: URL"
        raise BadImage(f"is an address, and no address is fetched. {way_out}")
    if not folder:
        raise BadImage("is neither a data: URL nor an image in base64, and no file is read here")
    if len(text) > _LONGEST_PATH:
        raise BadImage("is neither a path, a data: URL nor an image in base64")
    path = (Path.home() / text[2:] if text.startswith("~/") else folder / text).absolute()
    if "\\" in text and not os.path.lexists(path):  # as Windows writes it
        path = Path(str(path).replace("\\", "/"))
    return read_image_file(path, max_mb), path


def read_image_file(path: Path, max_mb: float) -> bytes:
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):  # reading a pipe or a device might never end
            raise BadImage(f"at {path} is not a regular file")
        require_a_small_file(found.st_size, max_mb)
        with path.open("rb") as file:
            return file.read(found.st_size)
    except FileNotFoundError:
        raise BadImage(f"is missing: there is no {path}") from None
    except (OSError, ValueError) as error:
        raise BadImage(f"at {path} cannot be read: {getattr(error, 'strerror', error)}") from None


def _from_base64(text: str, max_mb: float) -> bytes:
    if text[:5].lower() == "data:":
        head, _, text = text.partition(",")
        if not head.lower().endswith(";base64"):
            raise BadImage("is a data: URL that does not start like data:image/png;base64,")
    text = "".join(text.split()).rstrip("=")
    require_a_small_file(len(text) * 3 // 4, max_mb)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadImage("is not valid base64") from None


def _as_png(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    try:
        picture.convert("RGBA" if picture.has_transparency_data else "RGB").save(file, "PNG")
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read: {error}") from None
    return file.getvalue()
