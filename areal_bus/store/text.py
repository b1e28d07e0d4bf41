"""Opening text as people save it: gzipped or not, in any of the usual encodings, with any line ending."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet
import structlog

from areal_bus.errors import UserError

log = structlog.get_logger()
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Nearly any bytes decode as Windows-1252. These are signs of another alphabet or of damaged UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}|[\xc2-\xc3][\x80-\xbf]")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path}: its gzip data is damaged or cut short.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, _encoding(file, path))
        except UnicodeError:
            raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def _encoding(file: Any, path: Path) -> str:
    sample = _sample(file) if path.is_file() else file.peek(4096)  # a pipe can be read only once
    found = chardet.detect(sample, max_bytes=4 << 20, include_encodings=_ENCODINGS)["encoding"] or ""
    # The start of a pipe may end inside a UTF-8 character, which looks like Windows-1252.
    if found == "Windows-1252" and path.is_file() and not (sample.isascii() or _NOT_WESTERN.search(sample)):
        log.warning("not UTF-8, so it is read as Windows-1252", file=str(path))
        return found
    return found if found.lower().startswith("utf") else "utf-8"  # this reads ASCII and refuses the rest


def _sample(file: IO[bytes]) -> bytes:
    """The first block, and the first one that is not ASCII, so that a large file is never held in memory."""
    blocks = iter(lambda: file.read(1 << 20), b"")
    if (sample := next(blocks, b"")).isascii():
        sample += next((block for block in blocks if not block.isascii()), b"")
    sample += file.read(4)  # completes the last character
    file.seek(0)
    return sample.removesuffix(b"\x1a")  # DOS ends a file with this, and chardet takes it for binary data


def without_a_fence(text: str) -> str:
    """Remove the ``` lines around text that was copied from a chat or a README, keeping line numbers."""
    if not re.match(r"\s*```", text):
        return text
    return re.sub(r"```\s*\Z", "", re.sub(r"```.*", "", text, count=1))
