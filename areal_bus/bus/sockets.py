"""ZeroMQ sockets that are always encrypted and always authenticated."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple, NoReturn, Self

import zmq
import zmq.asyncio
from zmq.asyncio import Socket
from zmq.utils import z85

from areal_bus.bus.codec import MAX_EVENT_BYTES
from areal_bus.bus.keys import Key
from areal_bus.errors import UserError
from areal_bus.system.network import is_loopback

WORKERS_TOPIC = b"workers"
TAP_TOPIC = b"tap"
BULK_QUEUE = 4  # messages in ZeroMQ's own queue, each at most MAX_EVENT_BYTES
BACKLOG = 4096  # all workers may connect at once
_BURST = 8  # messages taken before other tasks get a turn


class Address(NamedTuple):
    host: str
    port: int  # 0 is any free port

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"tcp://([\w.*-]+):(\d{1,5}|\*)", text)
        port = int(match[2].replace("*", "0")) if match else -1
        if not match or port > 65535:
            raise UserError(f'"{text}" is not an address. Write tcp://HOST:PORT.')
        return cls(match[1], port)

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def at(self, port: int) -> "Address":
        return Address(self.host, port)

    def __str__(self) -> str:
        return f"tcp://{self.host}:{self.port or '*'}"


LOOPBACK = Address("127.0.0.1", 0)


class Sockets:
    """Makes sockets, and closes them all at the end of a `with` block."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.set(zmq.MAX_SOCKETS, 16384)
        self._auth_requests = self._context.socket(zmq.REP)
        self._auth_requests.bind("inproc://zeromq.zap.01")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.destroy()

    def bind(self, kind: int, address: Address, queue: int = 1000) -> tuple[Socket, int]:
        """The socket and its port. The system picks a free port as it binds, so there is no race."""
        socket = self._socket(kind, queue)
        socket.curve_server = True
        socket.backlog = BACKLOG
        socket.zap_domain = b"areal-bus"  # without a domain, CURVE lets in any client key
        if kind == zmq.ROUTER:
            socket.router_handover = True  # a peer's new connection replaces one that only looks alive
        try:
            socket.bind(str(address))
        except zmq.ZMQError:
            socket.close()
            raise
        return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def client(self, kind: int, queue: int = 1000) -> Socket:
        socket = self._socket(kind, queue)
        socket.curve_publickey = socket.curve_serverkey = self._key.public
        return socket

    def connect(self, kind: int, address: Address, queue: int = 1000) -> Socket:
        socket = self.client(kind, queue)
        socket.connect(str(address))
        return socket

    def connect_as(self, name: str, address: Address) -> Socket:
        """To a ROUTER, which can then send to `name`."""
        socket = self.client(zmq.DEALER)
        socket.routing_id = name.encode()
        socket.immediate = True
        socket.connect(str(address))
        return socket

    def subscribe(self, address: Address, topic: bytes) -> Socket:
        socket = self.connect(zmq.SUB, address)
        socket.subscribe(topic)
        return socket

    async def authenticate(self) -> NoReturn:
        """Serve ZeroMQ's authentication requests (ZAP). Nobody can connect unless this runs."""
        known = z85.decode(self._key.public)
        while True:
            request = await self._auth_requests.recv_multipart()
            version, sequence, _, _, _, mechanism, *credentials = request
            allowed = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], known)
            status_code = b"200" if allowed else b"400"
            await self._auth_requests.send_multipart([version, sequence, status_code, b"", b"", b""])

    def _socket(self, kind: int, queue: int) -> Socket:
        socket = self._context.socket(kind)
        socket.curve_secretkey = self._key.secret
        # ZeroMQ silently disconnects on a longer frame. A shorter one reaches the codec, which reports it.
        socket.maxmsgsize = 4 * MAX_EVENT_BYTES
        socket.sndhwm = socket.rcvhwm = queue
        socket.immediate = kind == zmq.PUSH  # or it would go on queueing for a dead peer
        return socket


async def messages(socket: Socket) -> AsyncIterator[list[bytes]]:
    while True:
        yield await socket.recv_multipart()
        for _ in range(_BURST):
            if not (frames := _receive_if_ready(socket)):
                break
            yield frames
        await asyncio.sleep(0)  # recv does not yield while messages are ready, which starves other tasks


def _receive_if_ready(socket: Socket) -> list[bytes]:
    frames: list[bytes] = []
    with suppress(zmq.Again):
        while not frames or socket.get(zmq.RCVMORE):
            frames.append(zmq.Socket.recv(socket, zmq.NOBLOCK))
    return frames
