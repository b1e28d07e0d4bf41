"""The example's stand-in judge on a loopback port, in a thread, with a record of what it was asked."""

import asyncio
import runpy
import threading
import time
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

_EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/judge/server.py"))
completion, judgement = _EXAMPLE["completion"], _EXAMPLE["judgement"]


class Asked(NamedTuple):
    body: dict
    headers: dict
    time: float


class JudgeServer:
    """`script` has a function for each of the first requests, from the request and its body to a response."""

    def __init__(self, delay_s=0.0, key=None, script=()):
        self.delay_s, self.key, self.script = delay_s, key, list(script)
        self.requests, self.most_at_once, self._at_once = [], 0, 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def overrides(self):
        settings = {"url": self.url, "model": "stand-in", "rubric": "Reward digits."}
        return ["reward.function=judge", *(f"reward.judge.{key}={value}" for key, value in settings.items())]

    async def _start(self):
        app = web.Application(client_max_size=16 << 20)
        app.router.add_post("/v1/chat/completions", self._reply)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def _reply(self, request):
        body = await request.json()
        self.requests.append(Asked(body, dict(request.headers), time.time()))
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": f"bad key {request.headers.get('Authorization')}"}, status=401)
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            await asyncio.sleep(self.delay_s)
        finally:
            self._at_once -= 1
        return self.script.pop(0)(request, body) if self.script else completion(judgement(body["messages"]))
