"""Taking in the images that an episode's requests, tools and workflow bring."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from areal_bus.rollout.calls import CallRefused
from areal_bus.rollout.chat_images import ONLY_TEXT, ChatImages, Part, ShownImage
from areal_bus.rollout.function_tool import as_text
from areal_bus.rollout.image_results import PYTHON_IMAGES, ImageForms
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.requests.fields import joined
from areal_bus.store.image_files import BadImage
from areal_bus.store.image_values import is_image_part

MOST_IMAGES = 500  # in one request or result
_LARGEST_AT_ONCE = 4


class _Found(NamedTuple):
    given: Any
    field: str  # as in messages[2].content[0]
    part: Part  # of text, which takes its place


class EpisodeImages:
    """It holds them until the episode ends, so that their markers count."""

    def __init__(
        self,
        images: ChatImages,
        waiting: Callable[[], AbstractContextManager[None]],
        of_the_task: Iterable[ShownImage] = (),
    ) -> None:
        """`waiting` is the sampler's."""
        self._images, self._waiting, self._held = images, waiting, set(of_the_task)

    @property
    def request_bytes(self) -> int:
        """The room that a request gets for its images, which an agent sends again with every call."""
        return int(_LARGEST_AT_ONCE * self._images.config.max_mb * 1e6 * 4 / 3) * self._images.are_read

    async def in_messages(self, messages: Any, field: str) -> Any:
        """A copy of any API's messages, in which each image is a part of text: its marker.

        Whatever else is wrong with them is left for the API's reader. Raises CallRefused.
        """
        found: list[_Found] = []
        messages = _with_parts_of_text(messages, field, found)
        _require_few(len(found), "request")
        with self._waiting() if found else nullcontext():
            for given, name, part in found:
                part["text"] = await self._of_a_message(given, name)
        return messages

    async def _of_a_message(self, given: Any, field: str) -> str:
        if not self._images.are_read:
            kind = given.get("type") if isinstance(given, dict) else None
            what = f'{field}.type is "{kind}"' if kind else f"{field} is an image"
            raise CallRefused(f"{what}, but {ONLY_TEXT}.", field)
        _warn_of_detail(given)
        try:
            return await self._marker(given)
        except BadImage as error:
            raise CallRefused(f"{field}: the image {error}.", field) from None

    async def in_result(self, result: Any, from_json: bool = False) -> str | None:
        """The result as text with markers, or None if it shows no image. Raises BadImage or CallRefused."""
        are_read = self._images.are_read
        forms, found = ImageForms(paths=are_read, texts=are_read and from_json), list[Any]()
        forms.replaced(result, found.append)
        if not found:
            return None
        if not are_read:
            warn_once("result holds an image, which is not shown", f"{ONLY_TEXT}.")
            return None
        _require_few(len(found), "result")
        with self._waiting():
            markers = iter([await self._marker(given) for given in found])
        result = forms.replaced(result, lambda _: next(markers))
        texts = [_text_of(item) for item in (result if isinstance(result, list) else [result])]
        return joined(texts, "\n")

    async def as_content(self, result: Any, from_json: bool = False) -> str | list[Part] | None:
        """As `in_result`, in the form of a message's content that any client can send."""
        text = await self.in_result(result, from_json)
        return None if text is None else await self._images.thread(self._images.content, text)

    async def _marker(self, given: Any) -> str:
        self._held.add(shown := await self._images.thread(self._images.read, given))
        return shown.marker


def _with_parts_of_text(items: Any, field: str, found: list[_Found], depth: int = 0) -> Any:
    """`items` are messages, their parts, or the parts of a tool's result among those."""
    if depth and _is_an_image(items):
        items = [items]
    if not isinstance(items, list | tuple):
        return items
    copied, has_images = [], depth and any(map(_is_an_image, items))
    for index, item in enumerate(items):
        if has_images and _is_an_image(item):
            found.append(_Found(item, f"{field}[{index}]", item := {"type": "text"}))
        elif has_images and isinstance(item, str):
            item = {"type": "text", "text": item}
        elif isinstance(item, dict) and depth < 2 and item.get("role") != "assistant":
            for key in ("content", "output"):
                if not isinstance(item.get(key, ""), str):
                    item = item | {
                        key: _with_parts_of_text(item[key], f"{field}[{index}].{key}", found, depth + 1)
                    }
        copied.append(item)
    return copied


def _is_an_image(value: Any) -> bool:
    return isinstance(value, PYTHON_IMAGES) or is_image_part(value)


def _text_of(item: Any) -> str:
    is_a_part = isinstance(item, dict) and item.get("type") in ("text", "input_text") and "text" in item
    return as_text(item["text"] if is_a_part else item)


def _require_few(images: int, holder: str) -> None:
    if images > MOST_IMAGES:
        raise CallRefused(f"The {holder} has {images:,} images, and the limit is {MOST_IMAGES}.")


def _warn_of_detail(part: Any) -> None:
    holders = [part, part.get("image_url")] if isinstance(part, dict) else []
    if any(isinstance(holder, dict) and holder.get("detail") not in (None, "auto") for holder in holders):
        warn_once("requests set an image's detail, which is not applied: images.processor decides its size")
