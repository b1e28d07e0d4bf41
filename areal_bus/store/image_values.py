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

from areal_bus.store.image_files import BadImage, as_viewed, require_a_small_file, require_few_pixels

_PART_TYPES = ("image", "image_url", "input_image")
# Where Hugging Face, OpenAI, Anthropic, MCP and transformers put the image. Its bytes come before its name.
_HOLDERS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]{1,15}://", re.IGNORECASE)
_STARTS_IN_BASE64 = re.compile(r"(?:iVBORw|/9j/|UklGR|R0lGOD|Qk[0-3]|SUkqA|TU0AK)[\w+/\s=-]{30,}", re.ASCII)
_ON_A_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
_LONGEST_PATH = 1000


class MissingImage(BadImage):
    """No file has its path."""


def is_image_part(part: Any) -> bool:
    """Whether this part of a message's content is an image. It may leave the image itself to a column."""
    if not isinstance(part, dict):
        return False
    return part["type"] in _PART_TYPES if part.get("type") else bool(part.get("image"))


def unwrapped(value: Any) -> Any:
    """The bytes or the text inside a content part or a {bytes, path} record. None if there are none."""
    while isinstance(value, dict):
        held = (value.get(name) for name in _HOLDERS)
        value = next((inner for inner in held if _is_given(inner)), None)
    return value


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, str) else value is not None  # an array has no truth value


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text))


def is_inline(text: str) -> bool:
    """Whether the text is the image itself: a data: URL, or base64."""
    return text[:5].lower() == "data:" or bool(_STARTS_IN_BASE64.fullmatch(text))


def image_bytes(
    value: Any, max_mb: float, folder: Path | None, max_pixels: int = 1 << 30
) -> tuple[bytes, Path | None]:
    """They are not checked yet. Only with a `folder` to start from is a path read, and then returned too."""
    value = unwrapped(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value), None
    if isinstance(value, PIL.Image.Image):
        require_few_pixels(value, max_pixels)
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
    if _ON_A_DRIVE.match(text):
        raise BadImage("lies on a Windows drive. Give its path from the folder of the data file")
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
        raise MissingImage(f"is missing: there is no {path}") from None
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
        as_viewed(picture).save(file, "PNG")
    except Exception as error:  # Pillow decodes a file only now, and its readers raise many kinds
        raise BadImage(f"cannot be read: {error}") from None
    return file.getvalue()
