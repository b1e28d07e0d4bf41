"""Pulling one version from one source."""

import asyncio
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.asyncio import Socket

from areal_bus.bus.codec import decode, encode
from areal_bus.bus.link import Link
from areal_bus.bus.sockets import Address
from areal_bus.events import BadEvent, Chunk, PolicyVersion, ReadChunk
from areal_bus.system.threads import SerialThread
from areal_bus.weights.deltas import apply_difference
from areal_bus.weights.manifest import MANIFEST, BadWeights, file_sizes, verify
from areal_bus.weights.server import CHUNK_BYTES, WINDOW, read_chunk


class Weights(NamedTuple):
    policy: PolicyVersion
    folder: Path


class Download:
    def __init__(self, link: Link, thread: SerialThread, target: Weights, base: Weights | None) -> None:
        self.received_bytes = 0
        self._link, self._thread, self._target, self._base = link, thread, target, base

    async def run(self, source: Address) -> None:
        """Raises BadWeights if the copy is wrong, and TimeoutError if the source stops replying."""
        policy, folder = self._target
        with self._link.sockets.connect(zmq.DEALER, source, 2 * WINDOW) as socket:
            await self._pull(socket, [(MANIFEST, 0)])
            sizes = await self._thread(file_sizes, folder, policy.checksum)
            chunks = ((name, offset) for name in sizes for offset in range(0, sizes[name] or 1, CHUNK_BYTES))
            await self._pull(socket, chunks)
        await self._thread(verify, folder, policy.checksum)

    async def _pull(self, socket: Socket, chunks: Iterable[tuple[str, int]]) -> None:
        link, base = self._link, self._base.policy if self._base else None
        in_flight: deque[ReadChunk] = deque()
        for file, offset in chunks:
            version = self._target.policy.version
            request = ReadChunk(key=f"{file}/{offset}", version=version, file=file, offset=offset, base=base)
            in_flight.append(request)
            await socket.send(encode(link.run, link.name, request))
            if len(in_flight) == WINDOW:
                await self._receive(socket, in_flight.popleft())
        for request in in_flight:
            await self._receive(socket, request)

    async def _receive(self, socket: Socket, request: ReadChunk) -> None:
        async with asyncio.timeout(self._link.config.bus.lease_s):
            frame = await socket.recv()
        self.received_bytes += len(frame)
        await self._thread(self._store, request, frame)

    def _store(self, request: ReadChunk, frame: bytes) -> None:
        try:
            chunk = decode(frame, self._link.run).event
            if not isinstance(chunk, Chunk) or chunk.key != request.key or chunk.data is None:
                raise BadWeights(f"the source lacks {request.file} of version {request.version}.")
            data = chunk.data
            if chunk.base_checksum:
                if not self._base or chunk.base_checksum != self._base.policy.checksum:
                    raise BadWeights("the source sent a delta from another version than ours.")
                data = apply_difference(read_chunk(self._base.folder / request.file, request.offset), data)
        except (BadEvent, ValueError, FileNotFoundError) as error:
            raise BadWeights(f"a chunk of {request.file} is unusable: {error}.") from None
        with (self._target.folder / request.file).open("ab") as file:
            file.write(data)
