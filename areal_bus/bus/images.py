"""A worker's `ImageStore`. Other events name an image by its digest, and only these carry its bytes."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from uuid import uuid4

from areal_bus.errors import RunFailed
from areal_bus.events import ImageFile, ImageKept, KeepImage, ReadImage, Reply, Request
from areal_bus.images import Image

CACHE_BYTES = 512 << 20
_AT_ONCE = 2  # so that the largest images fit into the controller's queue for this worker


class BusImages:
    """Requests are repeated until they are answered, so a transfer outlasts a restart of the controller."""

    def __init__(self, request: Callable[[Request], Awaitable[Reply]], max_bytes: int = CACHE_BYTES) -> None:
        self._request, self._max_bytes = request, max_bytes
        self._cache: OrderedDict[str, Image] = OrderedDict()
        self._bytes = 0
        self._fetching: dict[str, asyncio.Task[Image]] = {}
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Semaphore(_AT_ONCE)

    async def get(self, digest: str) -> Image:
        if digest in self._cache:
            self._cache.move_to_end(digest)
            return self._cache[digest]
        if digest not in self._fetching:
            self._fetching[digest] = asyncio.create_task(self._fetch(digest))
        return await asyncio.shield(self._fetching[digest])  # others may wait for it too

    async def put(self, image: Image) -> None:
        """It asks every time, because the controller deletes images that nothing needs."""
        if image.digest not in self._sending:
            self._sending[image.digest] = asyncio.create_task(self._send(image))
        await asyncio.shield(self._sending[image.digest])

    async def _fetch(self, digest: str) -> Image:
        try:
            async with self._turn:
                reply = await self._request(ReadImage(key=_new_key(), digest=digest))
        finally:
            del self._fetching[digest]
        assert isinstance(reply, ImageFile)
        if reply.data is None:
            raise RunFailed(f"the controller does not have the image {digest}.")
        image = Image.of(reply.data)
        if image.digest != digest:
            raise RunFailed(f"the image {digest} arrived damaged.")
        self._remember(image)
        return image

    async def _send(self, image: Image) -> None:
        try:
            for data in (None, image.data):
                reply = await self._request(KeepImage(key=_new_key(), digest=image.digest, data=data))
                if isinstance(reply, ImageKept) and reply.kept:
                    return
        finally:
            del self._sending[image.digest]
        raise RunFailed(f"the image {image.digest} reached the controller damaged.")

    def _remember(self, image: Image) -> None:
        self._cache[image.digest] = image
        self._bytes += len(image.data)
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._cache.popitem(last=False)[1].data)


def _new_key() -> str:
    return f"image/{uuid4().hex}"
