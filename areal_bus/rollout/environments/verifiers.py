"""Playing a taskset of verifiers, whose own harness calls the episode's endpoint."""

import asyncio
import itertools
import json
import subprocess
import uuid
from asyncio.subprocess import PIPE
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from areal_bus.data.own_scoring import ENVIRONMENT, environment_of
from areal_bus.errors import UserError
from areal_bus.rollout.environments.processes import Restarted, python_with, running, search_path
from areal_bus.rollout.episode import Episode
from areal_bus.rollout.grading import AnswerFailed
from areal_bus.system.processes import child_environment

Data = dict[str, Any]
_WORKER = Path(__file__).with_name("verifiers_worker.py")
_DIED = "its process died."


class Verifiers:
    """A workflow with the tasks, tools and rewards of a taskset of verifiers.

    `taskset` is the id of one that `python` has installed, or a FILE.py. `settings` is what verifiers calls
    the [env] block. Each episode starts a program, so a generator plays at most `concurrency` at once.
    """

    def __init__(
        self,
        taskset: str | Path,
        *,
        python: str | Path | None = None,
        settings: Data | None = None,
        concurrency: int = 32,
    ) -> None:
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        self._taskset, self._python, self._settings = str(taskset), python, settings or {}
        self._concurrency = concurrency

    def tasks(self, held_out: bool, size: int | None = None, skip: int = 0, **options: Any) -> Iterator[Data]:
        """For `workflow:tasks`. `options` are settings of the taskset, such as its split."""
        command, environment = self._worker({"options": options, "size": size, "skip": skip})
        done = subprocess.run(command, env=child_environment(environment), input=b"", stdout=PIPE)
        *tasks, last = [json.loads(line) for line in done.stdout.splitlines()] or [None]
        self._require_ready(last)
        for task in tasks:
            prompt = {"prompt": task["text"]} if task["text"].strip() else {}
            yield prompt | {ENVIRONMENT: {"verifiers": options, "task_json": task["json"]}}

    async def __aenter__(self) -> Self:
        self._pending: dict[int, asyncio.Future[Data]] = {}
        self._numbers, self._places = itertools.count(), asyncio.Semaphore(self._concurrency)
        self._process = await Restarted(self._live).__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._process.__aexit__()

    async def __call__(self, episode: Episode) -> float:
        task = environment_of(episode.row) or {}
        if "verifiers" not in task:
            raise AnswerFailed("verifiers plays only its own tasks. Set data.train=workflow:tasks.")
        with episode._sampler.waiting():
            await self._places.acquire()
        try:
            reply = await self._ask(task | {"base_url": episode.base_url, "api_key": episode.api_key})
        finally:
            self._places.release()
        # A harness fails when it is told that the context is full, which is a truncated answer and no fault.
        if "error" in reply and not episode._sampler.overflow:
            raise AnswerFailed(f"verifiers: {reply['error']}")
        return float(reply.get("reward", 0.0))

    async def _ask(self, request: Data) -> Data:
        await self._process.ready()
        number = next(self._numbers)
        self._pending[number] = asyncio.get_running_loop().create_future()
        self._send(request | {"id": number})
        try:
            return await self._pending[number]
        except asyncio.CancelledError:
            self._send({"cancel": number})
            raise
        finally:
            del self._pending[number]

    def _send(self, message: Data) -> None:
        if not self._requests.is_closing():
            self._requests.write(json.dumps(message).encode() + b"\n")

    async def _live(self, on_ready: Callable[[], None]) -> None:
        command, environment = await asyncio.to_thread(self._worker, None)
        async with running(command, environment, stdin=PIPE, stdout=PIPE) as worker:
            assert worker.stdin and worker.stdout
            self._requests = worker.stdin
            self._require_ready(json.loads(await worker.stdout.readline() or "null"))
            on_ready()
            async for line in worker.stdout:
                reply = json.loads(line)
                if (future := self._pending.get(reply["id"])) and not future.done():
                    future.set_result(reply)
        for future in self._pending.values():
            if not future.done():
                future.set_result({"error": _DIED})

    def _worker(self, listing: Data | None) -> tuple[list[str], dict[str, str]]:
        """The command and the variables of a process that lists tasks, or else plays them."""
        taskset, environment = self._taskset, {"VF_RUN_ID": uuid.uuid4().hex, "PYTHONHASHSEED": "0"}
        if taskset.endswith(".py"):
            if not Path(taskset).is_file():
                raise UserError(f"{taskset}: no such file.")
            environment |= search_path(Path(taskset).resolve().parent)
            taskset = Path(taskset).stem
        job = json.dumps({"taskset": taskset, "settings": self._settings, "listing": listing}, default=str)
        return [python_with("verifiers", self._python), "-P", str(_WORKER), job], environment

    def _require_ready(self, reply: Data | None) -> None:
        if not (reply and reply.get("ready")):
            raise UserError(f"verifiers cannot load {self._taskset}: {(reply or {}).get('error', _DIED)}")
