"""Passing on what rewards print, up to a limit, so that it cannot fill the disk."""

import asyncio
import codecs
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from areal_bus.system.escapes import printable

BYTES_AN_HOUR = 1 << 20


class PrintedText:
    """One allowance for all the graders of a pool, which a new grader does not renew."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._since, self._room = clock(), BYTES_AN_HOUR

    async def pass_on(self, stream: asyncio.StreamReader) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        while data := await stream.read(1 << 16):
            if text := self.allowed(decoder.decode(data)):
                with suppress(OSError):
                    print(text, end="", file=sys.stderr, flush=True)

    def allowed(self, text: str) -> str:
        if self._clock() - self._since >= 3600:
            self._since, self._room = self._clock(), BYTES_AN_HOUR
        if self._room < 0:
            return ""
        shown = printable(text).encode()
        room, self._room = self._room, self._room - len(shown)
        if self._room >= 0:
            return shown.decode()
        note = "the rewards have printed 1 MB. What more they print within this hour is left out."
        return f"{shown[:room].decode(errors='ignore')}\nwarning: {note}\n"
