"""Reading an image file's bytes, within the run's limits."""

import io
import re

import PIL.Image
import PIL.ImageOps

from areal_bus.errors import UserError
from areal_bus.images import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads some others by running a program
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_FILE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL
)


class BadImage(UserError):
    """Its message continues "the image ..."."""


def starts_like_an_image(data: bytes | bytearray) -> bool:
    return bool(_FILE_START.match(data))


def require_a_small_file(size: int, max_mb: float) -> None:
    if size > max_mb * 1e6:
        raise BadImage(f"has {size / 1e6:.3g} MB, and images.max_mb is {max_mb:g}")


def require_few_pixels(picture: PIL.Image.Image, max_pixels: int) -> None:
    if not 0 < picture.width * picture.height <= max_pixels:
        limit = f", and images.max_pixels is {max_pixels}" if all(picture.size) else ""
        raise BadImage(f"has {picture.width} x {picture.height} pixels{limit}")


def checked_image(data: bytes, max_mb: float, max_pixels: int) -> Image:
    require_readable(data, max_mb, max_pixels)
    return Image.of(data)


def require_readable(data: bytes, max_mb: float, max_pixels: int, decode: bool = True) -> None:
    """It is decoded, but only if its file and its header are within the limits."""
    require_a_small_file(len(data), max_mb)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as opened:
            require_few_pixels(opened, max_pixels)
            if decode:
                as_viewed(opened)
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is not in a format that is read: {', '.join(FORMATS)}") from None
    except BadImage:
        raise
    except Exception as error:  # Pillow's readers raise errors of many kinds for a damaged file
        raise BadImage(f"cannot be read: {error}") from None


def pixels(image: Image) -> PIL.Image.Image:
    with PIL.Image.open(io.BytesIO(image.data), formats=FORMATS) as opened:
        return as_viewed(opened)


def as_viewed(opened: PIL.Image.Image) -> PIL.Image.Image:
    """A copy, upright and in RGB, as a viewer shows it on a white page."""
    upright = PIL.ImageOps.exif_transpose(opened)
    if upright.mode.startswith("I;16"):  # converting would clip it, and leave it nearly all white
        upright = upright.convert("I").point(lambda value: value / 257)
    if upright.has_transparency_data:
        page = PIL.Image.new("RGBA", upright.size, "white")
        upright = PIL.Image.alpha_composite(page, upright.convert("RGBA"))
    viewed = upright if upright.mode == "RGB" else upright.convert("RGB")
    viewed.info = {}  # or a file made from it would get the colour profile of another mode
    return viewed
