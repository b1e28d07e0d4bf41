"""Listening on loopback, and giving each request to the episode whose key it bears."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from areal_bus.rollout.conversation import Conversation


class Endpoint:
    def __init__(self) -> None:
        self.origin = ""  # as in http://127.0.0.1:4711
        self._conversations: dict[str, Conversation] = {}

    @property
    def base_url(self) -> str:
        return f"{self.origin}/v1"

    def new_key(self, conversation: Conversation) -> str:
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._conversations[key] = conversation
        return key

    def revoke(self, key: str) -> None:
        del self._conversations[key]


@asynccontextmanager
async def open_endpoint() -> AsyncIterator[Endpoint]:
    endpoint, runner = Endpoint(), web.AppRunner(web.Application())
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        endpoint.origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield endpoint
    finally:
        await runner.cleanup()
