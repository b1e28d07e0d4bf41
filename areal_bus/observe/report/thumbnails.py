"""Small copies of a run's images, which the report's page holds."""

import base64
import io
from typing import NamedTuple

from areal_bus.store.folder import RunFolder
from areal_bus.store.image_files import pixels
from areal_bus.store.kept_images import sound_image

_SIDE = 224  # pixels
MOST_CHARACTERS = 4 << 20  # of all on a page


class Thumbnail(NamedTuple):
    url: str  # empty if there is none
    note: str


class Thumbnails:
    def __init__(self) -> None:
        self._room = MOST_CHARACTERS
        self._made: dict[str, Thumbnail] = {}

    def take(self, folder: RunFolder, digest: str) -> Thumbnail:
        """Each call counts, because the page repeats an image wherever it shows it."""
        name = folder.image(digest).relative_to(folder.path)
        if self._room > 0 and digest not in self._made:
            if not (image := sound_image(folder, digest)):
                return Thumbnail("", f"{name} is missing or damaged.")
            picture, file = pixels(image), io.BytesIO()
            note = f"{name}, {picture.width} x {picture.height} pixels"
            picture.thumbnail((_SIDE, _SIDE))
            picture.save(file, "JPEG", quality=85, subsampling=0)
            url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            self._made[digest] = Thumbnail(url, note)
        self._room -= len(self._made[digest].url) if digest in self._made else 1
        return (
            self._made[digest]
            if self._room >= 0
            else Thumbnail("", f"{name} is not shown, for lack of room.")
        )
