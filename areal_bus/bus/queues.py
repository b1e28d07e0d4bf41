"""Sending and receiving many events at little cost for each.

pyzmq's asyncio calls make a future and several system calls for every message. These use the plain calls.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

import zmq
from zmq.asyncio import Socket

from areal_bus.bus.codec import MAX_EVENT_BYTES

MAX_BACKLOG_BYTES = 2 * MAX_EVENT_BYTES
MESSAGE_BYTES = 128 << 10  # events are joined into messages of up to this size
_BURST = 8  # messages taken before other tasks get a turn
_FIRST_RETRY_S, _LAST_RETRY_S = 0.001, 0.1
# Plain numbers, because each use of pyzmq's enums costs more than the call that it is for.
_NOBLOCK, _MORE, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_plain: Any = zmq.backend.Socket
Frame = bytes | Callable[[], bytes]  # an encoded event, or a way to encode it when its turn comes


class Channel:
    """A socket. Read it inside `with`, which makes the event loop watch it."""

    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self._has_input = asyncio.Event()
        self._is_watched = False

    def __enter__(self) -> Self:
        self._descriptor, self._is_watched = self.socket.fileno(), True
        asyncio.get_running_loop().add_reader(self._descriptor, self._poll)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_watched = False
        asyncio.get_running_loop().remove_reader(self._descriptor)

    async def messages(self) -> AsyncIterator[memoryview]:
        """The last part of each message."""
        while True:
            for _ in range(_BURST):
                if not self._poll():
                    self._has_input.clear()
                    await self._has_input.wait()
                    break
                part = _plain.recv(self.socket, _NOBLOCK, copy=False)
                while part.more:
                    part = _plain.recv(self.socket, _NOBLOCK, copy=False)
                yield part.buffer
            else:
                await asyncio.sleep(0)

    def try_to_send(self, message: bytes, peer: bytes | None = None) -> bool:
        """False if the peer is not connected, or has too much to read."""
        try:
            if peer:
                _plain.send(self.socket, peer, _NOBLOCK | _MORE)
            _plain.send(self.socket, message, _NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        finally:
            if self._is_watched:
                self._poll()  # sending may have used up the descriptor's signal that there is input
        return True

    def _poll(self) -> bool:
        if has_input := bool(_plain.get(self.socket, _EVENTS) & _POLLIN):
            self._has_input.set()
        return has_input


class SendQueue:
    """Sends events to one peer, in order and without waiting. Those of one turn of the loop go together.

    If too many bytes are queued it drops, and retries recover.
    """

    def __init__(self, channel: Channel, peer: bytes | None = None) -> None:
        self.channel = channel
        self._peer = peer
        self._frames: deque[Frame] = deque()
        self._backlog_bytes = 0
        self._next_try: asyncio.Handle | None = None
        self._retry_s = _FIRST_RETRY_S

    def post(self, frame: Frame) -> None:
        if isinstance(frame, bytes):
            if self._backlog_bytes + len(frame) > MAX_BACKLOG_BYTES:
                return
            self._backlog_bytes += len(frame)
        self._frames.append(frame)
        self._next_try = self._next_try or asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        """Send now all that the socket takes, and the rest later."""
        if self._next_try:
            self._next_try.cancel()
            self._next_try = None
        while self._frames and not self.channel.socket.closed:
            message = self._take_message()
            if not self.channel.try_to_send(message, self._peer):
                self._put_back(message)
                self._next_try = asyncio.get_running_loop().call_later(self._retry_s, self.flush)
                self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
                return
            self._retry_s = _FIRST_RETRY_S

    def close(self) -> None:
        """Drop what the socket does not take now."""
        self.flush()
        self._frames.clear()
        self._backlog_bytes = 0

    def _take_message(self) -> bytes:
        parts: list[bytes] = []
        size = 0
        while self._frames:
            frame = self._frames.popleft()
            if isinstance(frame, bytes):
                self._backlog_bytes -= len(frame)
            else:
                frame = frame()
            size += len(frame)
            if parts and size > MESSAGE_BYTES:
                self._put_back(frame)
                break
            parts.append(frame)
        return b"".join(parts)

    def _put_back(self, frame: bytes) -> None:
        self._frames.appendleft(frame)
        self._backlog_bytes += len(frame)
