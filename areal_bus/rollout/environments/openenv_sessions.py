"""Sessions with an OpenEnv server, over its WebSocket protocol.

OpenEnv's own client cannot be installed beside vLLM, as they need different releases of mcp.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any

import aiohttp
import structlog

_LONGEST_MESSAGE = 100 << 20  # as for OpenEnv's client
_ASK_AGAIN_S = 0.25  # the server tells nobody when another generator's session ends


class OpenEnvError(RuntimeError):
    def __init__(self, error: dict[str, Any]) -> None:
        self.code = error.get("code")
        details = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.get("errors", ())]
        super().__init__("; ".join([str(error.get("message")), *details]))


class Session:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._replies: asyncio.Queue[Any] = asyncio.Queue()
        # Only a socket that is being read answers pings, and the model's turn may outlast the server's wait.
        self._reading = asyncio.create_task(self._read())

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        with suppress(ConnectionError):  # a server that is full has replied and hung up already
            await self._socket.send_json({"type": kind} | ({} if data is None else {"data": data}))
        if (message := await self._replies.get()) is None:
            self._replies.put_nowait(None)
            raise ConnectionError("the OpenEnv server closed the session")
        if (reply := message.json())["type"] == "error":
            raise OpenEnvError(reply["data"])
        return dict(reply["data"])

    async def close(self) -> None:
        try:
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(1):  # the server hangs up once it has freed the session
                    await self._socket.send_json({"type": "close"})
                    await self._reading
        finally:
            await self._socket.close()

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if message.type == aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message)
        finally:
            self._replies.put_nowait(None)


class Sessions:
    """Episodes queue here when the server is full. Only the first in the queue keeps asking."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url = http, url
        self._queue = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._open = 0
        self._has_been_full = False

    @asynccontextmanager
    async def one(self, waiting: Callable[[], AbstractContextManager[None]]) -> AsyncIterator[Session]:
        """`waiting` goes around a wait for our other episodes. A server that others keep full times out."""
        session = None if self._queue.locked() else await self._try()
        if not session:
            with waiting():
                await self._queue.acquire()
            try:
                session = await self._wait_for_room(waiting)
            finally:
                self._queue.release()
        self._open += 1
        try:
            yield session
        finally:
            try:
                await session.close()
            finally:
                self._open -= 1
                self._one_ended.set()

    async def _wait_for_room(self, waiting: Callable[[], AbstractContextManager[None]]) -> Session:
        while True:
            self._one_ended.clear()
            with waiting() if self._open else nullcontext():
                while not (session := await self._try()):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._one_ended.wait(), _ASK_AGAIN_S)
                    if self._one_ended.is_set():
                        break
            if session:
                return session

    async def _try(self) -> Session | None:
        session = Session(await self._http.ws_connect(f"{self._url}/ws", max_msg_size=_LONGEST_MESSAGE))
        try:
            await session.ask("state")
        except BaseException as error:
            code = error.code if isinstance(error, OpenEnvError) else None
            if code == "EXECUTION_ERROR":  # an environment may have no state before its reset
                return session
            await session.close()
            if code != "CAPACITY_REACHED":
                raise
            if not self._has_been_full:
                self._has_been_full = True
                structlog.get_logger().info("episodes wait for the OpenEnv server", because=str(error))
            return None
        return session
