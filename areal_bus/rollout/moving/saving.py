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
        self._joins = link.joins
        self._turn = asyncio.Lock()

    async def run(self) -> NoReturn:
        """Waits for: the next heartbeat, and the controller's `Ack`."""
        while True:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.save())
                await asyncio.sleep(self._link.config.bus.heartbeat_s)

    async def save(self) -> None:
        """Returns when the controller has every token that there was when it was called."""
        if not self._link.config.generator.save_tokens:
            return
        async with self._turn:
            calls = list(self._calls())
            if self._joins != self._link.joins:  # a controller that has restarted has none of them
                self._joins = self._link.joins
                for call in calls:
                    call.saved = 0
            calls = [call for call in calls if call.saved < call.length]
            while calls:
                pieces, size = defaultdict[str, bytes](bytes), 0
                while calls and size < _EVENT_BYTES:
                    call = calls.pop()
                    pieces[call.group] += (piece := call.new_piece())
                    size += len(piece)
                await self._link.request(SaveTokens(key=_new_key(), pieces=dict(pieces)))

    async def read(self, group: str) -> dict[str, Completion]:
        """By call."""
        data, store = bytearray(), None
        while True:
            reply = await self._link.request(ReadTokens(key=_new_key(), group=group, offset=len(data)))
            assert isinstance(reply, SavedTokens)
            if data and reply.store != store:
                data.clear()
                continue
            data, store = data + reply.data, reply.store
            if len(data) >= reply.size:
                return await in_thread(assemble, bytes(data))


def _new_key() -> str:
    return f"tokens/{uuid4().hex}"
