"""Opening text as people save it: gzipped or not, in any of the usual encodings, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import structlog

from areal_bus.errors import UserError

log = structlog.get_logger()


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            yield gzip.GzipFile(fileobj=file) if packed else file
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
    start = file.peek(4)[:4]
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-32" if start == codecs.BOM_UTF32_LE else "utf-16"
    if len(start) == 4 and (start[0] == start[2] == 0) != (start[1] == start[3] == 0):
        return "utf-16-le" if start[0] else "utf-16-be"
    if not path.is_file():  # a pipe can be read only once
        return "utf-8-sig"
    # The first stretch that is not ASCII decides.
    while (block := file.read(1 << 20)) and block.isascii():
        pass
    block += file.read(4)
    file.seek(0)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(block)
        return "utf-8-sig"
    except UnicodeDecodeError:
        # Excel's plain CSV. Its accents stand among ASCII letters, unlike other alphabets' or UTF-8's bytes.
        if re.search(rb"[\x80-\xff]{3}|[\xc2-\xc3][\x80-\xbf]", block):
            raise
        log.warning("not UTF-8, so it is read as Windows-1252", file=str(path))
        return "cp1252"


def without_a_fence(text: str) -> str:
    """For text that was copied from a chat or a README with its ``` lines. Line numbers stay as they are."""
    if not re.match(r"\s*```", text):
        return text
    return re.sub(r"```\s*\Z", "", re.sub(r"```.*", "", text, count=1))
