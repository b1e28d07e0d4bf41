"""Ending a turn at a string, which may begin and end inside tokens."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]


def ends_with_stop(decode: Decode, stop: Sequence[str], ids: Sequence[int]) -> bool:
    """Asked after every token, so only the latest can hold a stop string. Each gives at least one byte."""
    tokens = max(len(text.encode()) for text in stop) + 1  # decoding may drop the first one's leading space
    latest = decode(ids[-tokens:])
    return any(text in latest for text in stop)


def cut_at_stop(text: str, stop: Sequence[str]) -> tuple[str, str | None]:
    """The text before the first stop string, and that string."""
    found = min((string for string in stop if string in text), key=text.index, default=None)
    return (text, None) if found is None else (text.partition(found)[0], found)


def ids_within(decode: Decode, ids: list[int], text: str) -> list[int]:
    """The first of these ids, as far as they stay within the text that was left by a cut."""
    low, high = 0, len(ids)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(decode(ids[:middle])) <= len(text) else (low, middle - 1)
    while low and not text.startswith(decode(ids[:low])):  # it ends inside a character
        low -= 1
    return ids[:low]
