"""A data set's images, by digest. Memory holds only where each one lies."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

from areal_bus.errors import EndsTheRun, RunFailed, UserError
from areal_bus.images import Image
from areal_bus.store.image_files import BadImage
from areal_bus.store.image_values import read_image_file
from areal_bus.system.threads import in_thread


class ImageLibrary:
    """Those that lay inside a data file are copied to a file with no name, which ends with the process.

    One value of a Parquet or gzip file can be read again only with much of what surrounds it.
    """

    def __init__(self, max_mb: float) -> None:
        self._max_mb = max_mb
        self._places: dict[str, str | tuple[int, int]] = {}  # a path, or a size and an offset in the spool
        self._spool: IO[bytes] | None = None

    def __contains__(self, digest: object) -> bool:
        return digest in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(self, image: Image, path: Path | None) -> None:
        self._places[image.digest] = str(path) if path else self._spooled(image.data)

    def read(self, digest: str) -> Image:
        """Blocking, and for any thread."""
        place = self._places[digest]
        if isinstance(place, tuple):
            assert self._spool
            return Image(digest, os.pread(self._spool.fileno(), *place))
        try:
            image = Image.of(read_image_file(Path(place), self._max_mb))
        except BadImage as error:
            raise EndsTheRun(f"an image of the data {error}. Put it back, and start again.") from None
        if image.digest != digest:
            raise EndsTheRun(f"{place} has changed since the data was read. Put it back, and start again.")
        return image

    def _spooled(self, data: bytes) -> tuple[int, int]:
        try:
            if not self._spool:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close)
            offset = self._spool.tell()
            self._spool.write(data)
            self._spool.flush()
        except OSError as error:
            raise UserError(
                f"the images inside the data files cannot be copied to {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for them."
            ) from None
        return len(data), offset


class LocalImages:
    """The `ImageStore` of a command that reads the data and plays the episodes in one process."""

    def __init__(self, of_rows: Callable[[str], Image | None]) -> None:
        self._of_rows = of_rows
        self._added = ImageLibrary(math.inf)
        self._seen: set[str] = set()

    async def get(self, digest: str) -> Image:
        image = await in_thread(self._added.read if digest in self._added else self._of_rows, digest)
        if not image:
            raise RunFailed(f"no row has the image {digest}.")
        self._seen.add(digest)
        return image

    async def put(self, image: Image) -> None:
        if image.digest not in self._seen:
            self._seen.add(image.digest)
            self._added.add(image, None)
