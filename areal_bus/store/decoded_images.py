"""Remembering which images have been decoded, so that `check`, `train` and its controller do that once."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from areal_bus.images import Image
from areal_bus.store.image_files import require_readable

_DIGEST_BYTES = 16
_MOST_BYTES = 32 << 20  # then the list starts again


class DecodedImages:
    """The list is only a cache: where it cannot be read or written, each image is decoded."""

    def check(self, image: Image, max_mb: float, max_pixels: int) -> None:
        """Raises BadImage. The limits are checked every time."""
        digest = bytes.fromhex(image.digest)
        is_new = digest not in self._known
        require_readable(image.data, max_mb, max_pixels, decode=is_new)
        if is_new:
            with suppress(OSError, RuntimeError), self._path.open("ab") as file:
                file.write(digest)

    @cached_property
    def _path(self) -> Path:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "areal-bus"
        return Path(os.environ.get("AREAL_BUS_CACHE") or usual) / "decoded-images"

    @cached_property
    def _known(self) -> set[bytes]:
        with suppress(OSError, RuntimeError):  # the second, for a user with no home
            self._path.parent.mkdir(parents=True, exist_ok=True)
            listed = self._path.read_bytes()
            if len(listed) < _MOST_BYTES and not len(listed) % _DIGEST_BYTES:
                return {listed[at : at + _DIGEST_BYTES] for at in range(0, len(listed), _DIGEST_BYTES)}
            self._path.unlink()
        return set()
