"""Sending unfinished answers' new tokens to the controller, and reading them back."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NoReturn
from uuid import uuid4

from areal_bus.bus.link import Link
from areal_bus.engines.protocol import Completion
from areal_bus.events import ReadTokens, SavedTokens, SaveTokens
from areal_bus.rollout.moving.calls import Call
from areal_bus.rollout.moving.pieces import assemble
from areal_bus.system.threads import in_thread

_EVENT_BYTES = 2 << 20  # and one more piece


class Saver:
    def __init__(self, link: Link, calls: Callable[[], Iterable[Call]]) -> None:
        self._link, self._calls = link, calls
        self._is_on = link.config.generator.save_tokens
        self._departed: list[Call] = []
        self._one_at_a_time = asyncio.Lock()

    async def run(self) -> NoReturn:
        """Waits for: the next heartbeat, and the controller's `Ack`."""
        while True:
            await asyncio.gather(self.save(), asyncio.sleep(self._link.config.bus.heartbeat_s))

    async def save(self) -> None:
        """Returns when the controller has every token that there was when it was called."""
        if not self._is_on:
            return
        async with self._one_at_a_time:
            calls = [call for call in (*self._departed, *self._calls()) if call.saved < call.length]
            self._departed = []
            while calls:
                pieces, size = defaultdict[str, bytes](bytes), 0
                while calls and size < _EVENT_BYTES:
                    call = calls.pop()
                    pieces[call.group] += (piece := call.new_piece())
                    size += len(piece)
                await self._link.request(SaveTokens(key=_new_key(), pieces=dict(pieces)))

    def include_once(self, calls: Iterable[Call]) -> None:
        """Calls that have left this generator, and whose last tokens may not have been sent."""
        if self._is_on:
            self._departed += calls

    def start_over(self) -> None:
        """A controller that has restarted has no tokens."""
        for call in self._calls():
            call.saved = 0

    async def read(self, group: str) -> dict[str, Completion]:
        """By call."""
        data, store = bytearray(), None
        while True:
            reply = await self._link.request(ReadTokens(key=_new_key(), group=group, offset=len(data)))
            assert isinstance(reply, SavedTokens)
            if data and reply.store != store:
                data.clear()
                continue
            data += reply.data
            store = reply.store
            if len(data) >= reply.size:
                return await in_thread(assemble, bytes(data))


def _new_key() -> str:
    return f"tokens/{uuid4().hex}"
