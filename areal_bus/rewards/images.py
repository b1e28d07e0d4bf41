"""Giving a row's images to the rewards that ask for them. Other rewards cost no transfer.

A row has markers in place of its images. The pool adds the files to a job, and the grader opens them.
"""

import base64
import json
import re
from typing import Any

from areal_bus.config.schema import RewardConfig
from areal_bus.data.columns import plain_name
from areal_bus.data.parts import names_in_code
from areal_bus.data.prompts import are_markers
from areal_bus.images import Image, ImageStore
from areal_bus.rewards.jobs import Fields
from areal_bus.store.image_files import pixels

_ALL = "images"
_MAY_HAVE_A_MARKER = re.compile("\ufffc|\\\\ufffc")  # JSON may write it either way


class WantedImages:
    """Of one source's rewards."""

    def __init__(self, config: RewardConfig) -> None:
        self._names = names_in_code(config.weights)

    async def fields(self, columns_json: str, store: ImageStore | None) -> Fields:
        """`images` has each wanted column's markers, and `image_files` each marker's file."""
        if not (store and self._names and _MAY_HAVE_A_MARKER.search(columns_json)):
            return {}
        row = json.loads(columns_json)
        columns = {key: value for key, value in row.items() if are_markers(value)}
        wanted = {key: value for key, value in columns.items() if plain_name(key) in self._names}
        if _ALL in self._names and _ALL not in map(plain_name, wanted):
            wanted[_ALL] = list(dict.fromkeys(_markers_in([*columns.values(), row])))
        files = {
            marker: base64.b64encode((await store.get(marker[1:])).data).decode()
            for marker in _markers_in(list(wanted.values()))
        }
        return {"images": wanted, "image_files": files} if wanted else {}


def opened_images(job: Fields) -> dict[str, Any]:
    """The columns that take the place of the row's, with Pillow images."""
    files = job.get("image_files", {})
    opened = {marker: pixels(Image(marker[1:], base64.b64decode(text))) for marker, text in files.items()}
    return {
        key: [opened[marker] for marker in value] if isinstance(value, list) else opened[value]
        for key, value in job.get("images", {}).items()
    }


def _markers_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [marker for item in items for marker in _markers_in(item)]
    return [value] if are_markers(value) else []
