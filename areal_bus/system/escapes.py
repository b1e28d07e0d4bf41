"""Text from a user, a model or a data set, kept from controlling a terminal."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction marks, lone surrogates and line separators
_HARMLESS = "\n\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"
_NOT_PLAIN = re.compile(r"[^ -~\n\t]")
# How tqdm, which libraries use for downloads, moves: up by whole writes, or back at the start of one.
_PROGRESS_BAR_MOVE = re.compile(r"(\x1b\[A)+\Z|\r?")


def escaped(text: str, escape: Callable[[str], str]) -> str:
    """`text`, with `escape` applied to each character that could control a terminal."""

    def replacement(match: re.Match[str]) -> str:
        char = match[0]
        return escape(char) if char not in _HARMLESS and unicodedata.category(char) in _UNSAFE else char

    return text if text.isprintable() else _NOT_PLAIN.sub(replacement, text)


def printable(text: str) -> str:
    """Escape every character that could control a terminal, for example as \\x1b."""
    return escaped(text, lambda char: ascii(char)[1:-1])


class _EscapingStream:
    """It escapes as JSON does, for example as \\u001b, so that a line of JSON keeps its meaning."""

    def __init__(self, stream: TextIO, shows_progress_bars: bool) -> None:
        self.stream, self._shows_progress_bars = stream, shows_progress_bars

    def write(self, text: str) -> int:
        move = _PROGRESS_BAR_MOVE.match(text) if self._shows_progress_bars else None
        start = move.end() if move else 0
        self.stream.write(text[:start] + escaped(text[start:], lambda char: json.dumps(char)[1:-1]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def escaping_output() -> Iterator[None]:
    """Escape all that is printed within. What draws on purpose writes to `unescaped(stream)`."""
    stdout = sys.stdout and _EscapingStream(sys.stdout, shows_progress_bars=False)  # None if it is closed
    stderr = sys.stderr and _EscapingStream(sys.stderr, shows_progress_bars=True)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        yield


def unescaped(stream: TextIO) -> TextIO:
    found: object = stream
    return found.stream if isinstance(found, _EscapingStream) else stream
