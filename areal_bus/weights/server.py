"""Passing versions on to generators, a chunk at a time. It keeps no state about any transfer."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import zmq

from areal_bus.bus.codec import decode, encode
from areal_bus.bus.link import Link
from areal_bus.bus.sockets import Address, messages
from areal_bus.events import BadEvent, Chunk, ReadChunk
from areal_bus.store.files import digest
from areal_bus.system.network import address_towards, is_loopback
from areal_bus.system.threads import SerialThread, for_ever
from areal_bus.weights.deltas import difference
from areal_bus.weights.manifest import MANIFEST

CHUNK_BYTES = 1 << 20
WINDOW = 4  # chunks that one transfer has in flight


def read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


class WeightServer:
    def __init__(self, link: Link, folder_of: Callable[[int], Path]) -> None:
        self.read_at: dict[int, float] = {}  # when each recent version was last asked for
        self._link = link
        self._folder_of = folder_of
        ours = address_towards(link.address.host)
        # On the controller's machine, listen where it does. Peers take loopback to mean that machine.
        host = link.welcome.bind_host if is_loopback(ours) else ours
        self._socket, port = link.sockets.bind(zmq.ROUTER, Address(host, 0), queue=2 * WINDOW)
        self.address = str(Address(ours, port))

    async def run(self) -> NoReturn:
        await for_ever(self._link.sockets.authenticate(), self._serve())

    async def _serve(self) -> None:
        link, thread = self._link, SerialThread("uploads")
        async for client, *frames in messages(self._socket):
            with suppress(BadEvent):
                if isinstance(request := decode(frames[-1], link.run).event, ReadChunk):
                    now = time.monotonic()
                    recent = now - link.config.bus.lease_s
                    self.read_at = {version: at for version, at in self.read_at.items() if at > recent}
                    self.read_at[request.version] = now
                    chunk = await thread(self.chunk, request)
                    await self._socket.send_multipart([client, encode(link.run, link.name, chunk)])

    def chunk(self, request: ReadChunk) -> Chunk:
        try:
            data = read_chunk(self._folder_of(request.version) / request.file, request.offset)
        except OSError:
            return Chunk(key=request.key, data=None)
        if base := request.base:
            with suppress(OSError):  # we may never have had the base, or have pruned it
                folder = self._folder_of(base.version)
                if digest(folder / MANIFEST) == base.checksum and (
                    delta := difference(read_chunk(folder / request.file, request.offset), data)
                ):
                    return Chunk(key=request.key, data=delta, base_checksum=base.checksum)
        return Chunk(key=request.key, data=data)
