"""Noticing images in a column of an unusual name. Without them, a model would learn to guess."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from areal_bus.data.columns import plain_name
from areal_bus.data.parts import media_items
from areal_bus.store.image_files import SUFFIXES, starts_like_an_image
from areal_bus.store.image_values import is_inline, unwrapped


def unshown_image_notes(
    first_values: dict[str, Any], unread: list[str], kept_out: Collection[str], are_read: Callable[[], bool]
) -> Iterator[str]:
    """For a set in which no image was found. `kept_out` is data.not_in_prompt."""
    for name in unread:
        is_wanted = plain_name(name) not in map(plain_name, kept_out)
        if is_wanted and any(map(_is_an_image, media_items(first_values.get(name)))) and are_read():
            yield (
                f'"{name}" seems to hold images, and the model is not shown them. Name that column in '
                "data.image_key to show them, or in data.not_in_prompt if the questions do not need them."
            )


def _is_an_image(item: Any) -> bool:
    value = unwrapped(item)
    if isinstance(value, str):
        return value.strip().lower().endswith(SUFFIXES) or (is_inline(value) and len(value) > 60)
    return isinstance(value, bytes) and starts_like_an_image(value)
