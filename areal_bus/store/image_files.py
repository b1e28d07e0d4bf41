"""Reading an image file's bytes, within the run's limits."""

import io

import PIL.Image
import PIL.ImageOps

from areal_bus.errors import UserError
from areal_bus.images import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads some others by running a program


class BadImage(UserError):
    """Its message continues "the image ..."."""


def require_a_small_file(size: int, max_mb: float) -> None:
    if size > max_mb * 1e6:
        raise BadImage(f"has {size / 1e6:.3g} MB, and images.max_mb is {max_mb:g}")


def checked_image(data: bytes, max_mb: float, max_pixels: int) -> Image:
    require_readable(data, max_mb, max_pixels)
    return Image.of(data)


def require_readable(data: bytes, max_mb: float, max_pixels: int, decode: bool = True) -> None:
    """It is decoded, but only if its file and its header are within the limits."""
    require_a_small_file(len(data), max_mb)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as opened:
            width, height = opened.size
            if width * height > max_pixels:
                raise BadImage(f"has {width} x {height} pixels, and images.max_pixels is {max_pixels}")
            if decode:
                _upright(opened)
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is not in a format that is read: {', '.join(FORMATS)}") from None
    except BadImage:
        raise
    except Exception as error:  # Pillow's readers raise errors of many kinds for a damaged file
        raise BadImage(f"cannot be read: {error}") from None


def pixels(image: Image) -> PIL.Image.Image:
    """Upright and in RGB, as a viewer shows it on a white page."""
    with PIL.Image.open(io.BytesIO(image.data), formats=FORMATS) as opened:
        upright = _upright(opened)
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _upright(opened: PIL.Image.Image) -> PIL.Image.Image:
    upright = PIL.ImageOps.exif_transpose(opened)
    if upright.mode.startswith("I;16"):  # converting would clip it, and leave it nearly all white
        upright = upright.convert("I").point(lambda value: value / 257)
    return upright.convert("RGBA")
