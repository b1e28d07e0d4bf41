"""Where in its prompt each of a row's images goes. By now they are markers: see image_rows.py."""

import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

from areal_bus.data.columns import plain_name
from areal_bus.data.messages import PLACEHOLDER
from areal_bus.data.prompts import Prompt, first_question
from areal_bus.data.references import BadRow
from areal_bus.data.templated import looks_templated
from areal_bus.images import MARKER

PLACEHOLDERS = re.compile(r"<image(?:[ _]?(\d{1,4}))?>")  # MMMU numbers them
_USUAL_NAME = re.compile(r"images?|image(?:url|path|file)s?|image(\d{1,4})")
_Edit = tuple[int, int, str]  # a start and an end in a text, and what takes that place


@lru_cache(maxsize=256)
def image_columns(keys: tuple[str, ...], image_key: str | None) -> list[str]:
    """In the row's order, but image_2 before image_10."""
    if image_key:
        return [key for key in keys if plain_name(key) == plain_name(image_key)]
    return sorted((key for key in keys if _USUAL_NAME.fullmatch(plain_name(key))), key=_number)


def marked(value: Any, known: Container[str]) -> list[str]:
    """The markers that a column holds in place of its images."""
    items = value if isinstance(value, list) else [value]
    found = (MARKER.fullmatch(item) for item in items if isinstance(item, str))
    return [marker[0] for marker in found if marker and marker[1] in known]


def has_a_placeholder(prompt: Prompt) -> bool:
    return any(PLACEHOLDERS.search(message["content"]) for message in prompt.messages)


def named_only_elsewhere(keys: Iterable[str], row: dict[str, Any], prompt: Prompt) -> set[str]:
    """Columns such as image_3, if `<image 3>` is only in a column like MMMU's explanation of the answer."""

    def numbers(texts: Iterable[Any]) -> set[int]:
        found = (PLACEHOLDERS.findall(text) for text in texts if isinstance(text, str))
        return {int(number) for own in found for number in own if number}

    asked = numbers(message["content"] for message in (*prompt.messages, *prompt.replies))
    elsewhere = numbers(row.values()) - asked if asked else ()
    return {key for key in keys if _number(key) in elsewhere}


def digests_in(prompt: Prompt, known: Container[str]) -> list[str]:
    texts = (message["content"] for message in (*prompt.messages, *prompt.replies))
    return list(dict.fromkeys(digest for text in texts for digest in MARKER.findall(text) if digest in known))


def require_shown(prompt: Prompt, key: str, known: Container[str]) -> None:
    """Of a row that has images. `key` is its prompt's column."""
    replies = [message for message in (*prompt.messages, *prompt.replies) if message["role"] == "assistant"]
    if digests_in(Prompt(replies), known):
        raise BadRow("one of the assistant's messages has an image, which a model cannot write.")
    if not digests_in(prompt, known):
        raise BadRow(
            f'its prompt is made from "{key}", and lacks the row\'s images. Name the column that has them '
            "in data.prompt_key, and put {prompt} into any data.prompt_template."
        )


def with_images(prompt: Prompt, columns: dict[str, list[str]]) -> Prompt:
    """Puts the columns' markers where the placeholders are, or else first."""
    messages = [*prompt.messages, *prompt.replies]
    texts = [message["content"] for message in messages]
    markers, by_number = _distinct(columns)
    found = [
        (index, place)
        for index, text in enumerate(texts)
        if messages[index]["role"] != "assistant"
        for place in PLACEHOLDERS.finditer(text)
    ]
    numbered = [place for _, place in found if place[1]]
    if unknown := [place[0] for place in numbered if int(place[1]) not in by_number]:
        raise BadRow(f"its text has {unknown[0]}, and it has no image of that number.")
    # data.prompt_template may name a column, and a content part may repeat one.
    shown = {by_number[int(place[1])] for place in numbered} | {m for m in markers if m in "".join(texts)}
    plain = len(found) - len(numbered)
    rest = markers if plain == len(markers) else [marker for marker in markers if marker not in shown]
    if plain and plain != len(rest):
        raise BadRow(
            f"it has {len(markers)} image{'s' * (len(markers) != 1)}, and {plain} {PLACEHOLDER} in its text. "
            "Give one for each image, or none to put the images first."
        )
    edits: list[list[_Edit]] = [[] for _ in texts]
    if rest and not plain:
        if looks_templated(texts[0]):
            raise BadRow(
                f"its prompt has a chat template already, so it needs an {PLACEHOLDER} for each image."
            )
        edits[first_question(messages)].append((0, 0, "".join(rest)))
    waiting = iter(rest)
    for index, place in found:
        edits[index].append((*place.span(), by_number[int(place[1])] if place[1] else next(waiting)))
    return _edited(prompt, edits)


def _number(key: str) -> int:
    found = _USUAL_NAME.fullmatch(plain_name(key))
    return int(found[1]) if found and found[1] else 0


def _distinct(columns: dict[str, list[str]]) -> tuple[list[str], dict[int, str]]:
    """All markers in order, and by their numbers. Some sets hold an image twice, as bytes and as a path."""
    markers: list[str] = []
    for key, own in columns.items():
        markers += own if _number(key) else [marker for marker in own if marker not in markers]
    named = {_number(key): own[0] for key, own in columns.items() if _number(key)}
    return markers, named or dict(enumerate(markers, 1))


def _edited(prompt: Prompt, edits: list[list[_Edit]]) -> Prompt:
    messages = []
    for message, own in zip([*prompt.messages, *prompt.replies], edits, strict=True):
        text = message["content"]
        for start, end, marker in reversed(own):
            text = text[:start] + marker + text[end:]
        messages.append(message | {"content": text})

    def moved(index: int, place: int) -> int:
        return place + sum(len(marker) - (end - start) for start, end, marker in edits[index] if end <= place)

    count = len(prompt.messages)
    return prompt._replace(
        content=messages[0]["content"] if isinstance(prompt.content, str) else messages[:count],
        replies=messages[count:],
        from_settings=[(n, moved(n, start), moved(n, end)) for n, start, end in prompt.from_settings],
    )
