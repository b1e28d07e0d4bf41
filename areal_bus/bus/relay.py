"""Passes connections on to a ZeroMQ socket, a few at a time.

ZeroMQ accepts every connection at once. Under a low limit on open files, a crowd of workers that come only to
be refused would leave none for the run folder. Here they wait in the kernel's queue, which costs no file.
"""

import asyncio
import socket
from contextlib import suppress
from typing import NoReturn

from areal_bus.bus.sockets import BACKLOG, Address
from areal_bus.system.threads import race

FILES_PER_CONNECTION = 3  # the client's, and both ends of the one that carries it on
_LONGEST_S = 30  # so that idle connections cannot keep queries out


class Relay:
    """It sees only encrypted bytes. The key is checked by the socket at `target`."""

    def __init__(self, address: Address, target: Address, connections: int) -> None:
        self._listener = socket.create_server((address.host.strip("*"), address.port), backlog=BACKLOG)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._target, self._free = target, asyncio.Semaphore(connections)

    async def serve(self) -> NoReturn:
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._free.acquire()
                    tasks.create_task(self._carry(await self._accept()))
        raise AssertionError("unreachable")

    async def _accept(self) -> socket.socket:
        while True:
            with suppress(OSError):  # the client has gone, or we have no file for it just now
                return (await asyncio.get_running_loop().sock_accept(self._listener))[0]
            await asyncio.sleep(0.1)

    async def _carry(self, client: socket.socket) -> None:
        try:
            with client, suppress(OSError), socket.socket() as onward:  # TimeoutError is an OSError
                for end in (client, onward):
                    end.setblocking(False)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                async with asyncio.timeout(_LONGEST_S):
                    await asyncio.get_running_loop().sock_connect(onward, tuple(self._target))
                    await race(_copy(client, onward), _copy(onward, client))
        finally:
            self._free.release()


async def _copy(source: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await loop.sock_recv(source, 1 << 16):
            await loop.sock_sendall(target, data)
