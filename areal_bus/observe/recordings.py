"""The tap's events in a file: a header line, and then a line of JSON for each."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import structlog

from areal_bus.errors import UserError
from areal_bus.events import Summary
from areal_bus.store.folder import require_format
from areal_bus.store.text import open_text

log = structlog.get_logger()
FORMAT = 1
_KIND = "areal-bus tap"


async def recorded(events: AsyncIterator[Summary], path: Path) -> AsyncIterator[Summary]:
    """Write each event to the file, and then yield it. The file is created with the first event."""
    if path.exists():
        raise UserError(f"--record {path}: it exists already. Name a new file.")
    with ExitStack() as stack:
        file = None
        async for summary in events:
            try:
                if file is None:
                    file = stack.enter_context(path.open("xb", buffering=0))
                    file.write(_line({"recording": _KIND, "format": FORMAT}))
                file.write(_line(summary.model_dump()))
            except OSError as error:
                raise UserError(f"--record {path}: cannot write it: {error.strerror}.") from None
            yield summary


async def replayed(path: Path, speed: float | None) -> AsyncIterator[Summary]:
    before = None
    for summary in _read(path):
        if speed and before is not None:
            await asyncio.sleep(max(summary.time - before, 0) / speed)
        before = summary.time
        yield summary


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _read(path: Path) -> Iterator[Summary]:
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        _require_a_header(next(lines, (0, ""))[1], path)
        for number, line in lines:
            try:
                yield Summary.model_validate_json(line)
            except ValueError:
                if line.endswith("\n"):
                    raise UserError(f"{path}, line {number}: not an event. Remove it to read on.") from None
                log.warning("the recording ends in the middle of an event", file=str(path))


def _require_a_header(line: str, path: Path) -> None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        header = json.loads(line)
        if header["recording"] == _KIND:
            require_format(header["format"], FORMAT, path)
            return
    raise UserError(f"{path}: not a recording. `areal-bus tap RUN --record FILE` makes one.")
