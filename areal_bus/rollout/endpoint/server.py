"""Listening on loopback, and giving each request to the episode whose key it bears."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from areal_bus.bus.open_files import raise_file_limit
from areal_bus.rollout.conversation import Conversation
from areal_bus.rollout.endpoint.routes import MOST_BYTES, Caller, respond

_BACKLOG = 4096  # every episode may connect at once, and a dropped connection waits a second to try again
_IDLE_S = 75  # clients give up an idle connection sooner, so we do not close one as it is used again
_SHUTDOWN_S = 0.1  # by then every episode has ended


class Endpoint:
    def __init__(self) -> None:
        self.origin = ""  # as in http://127.0.0.1:4711
        self._callers: dict[str, Caller] = {}

    @property
    def base_url(self) -> str:
        return f"{self.origin}/v1"

    def new_key(self, conversation: Conversation) -> str:
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._callers[key] = Caller(conversation)
        return key

    def revoke(self, key: str) -> None:
        del self._callers[key]

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Anthropic's SDK may send both headers, one of them with a key from its environment."""
        bearer = request.headers.get("Authorization", "").rpartition(" ")[2]
        caller = self._callers.get(request.headers.get("x-api-key", "")) or self._callers.get(bearer)
        return await respond(request, caller)


@asynccontextmanager
async def open_endpoint() -> AsyncIterator[Endpoint]:
    raise_file_limit()  # a workflow's call takes two files of this process, one for each end
    endpoint, application = Endpoint(), web.Application(client_max_size=MOST_BYTES)
    application.router.add_route("*", "/{path:.*}", endpoint.handle)
    runner = web.AppRunner(
        application,
        handler_cancellation=True,  # or a reply that no client receives would be trained on
        access_log=None,
        keepalive_timeout=_IDLE_S,
        shutdown_timeout=_SHUTDOWN_S,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=_BACKLOG).start()
        endpoint.origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield endpoint
    finally:
        await runner.cleanup()
