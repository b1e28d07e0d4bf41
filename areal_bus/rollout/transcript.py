"""The sequence that `generate`, `tell` and `append` extend, and the order in which they take effect."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from areal_bus.rollout.chat import Passage


@dataclass
class Transcript:
    last_passage: Passage
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    told: list[tuple[str, str]] = field(default_factory=list)  # text and role of messages that await a reply
    turns: int = 2  # as verl counts them, from the prompt and the first reply on
    is_out_of_room: bool = False

    def __post_init__(self) -> None:
        self.key = object()
        self._lock = asyncio.Lock()
        self._generating: asyncio.Task[object] | None = None

    def begin_reply(self) -> None:
        self.turns += bool(self.told)
        self.told = []

    @asynccontextmanager
    async def generating(self) -> AsyncIterator["Transcript"]:
        """This transcript once earlier calls have taken effect, or a copy if another turn is extending it."""
        task, branches, extended = asyncio.current_task(), self._is_generating, self
        if not branches:
            self._generating = task
        try:
            async with self._lock:
                if branches:
                    extended = replace(self, ids=list(self.ids), told=list(self.told))
                    extended._generating = task
            yield extended
        finally:
            if extended._generating is task:
                extended._generating = None

    @asynccontextmanager
    async def extending(self, method: str) -> AsyncIterator[None]:
        """Calls take turns in the order in which they were made, but none may overlap a `generate`."""
        if self._is_generating:
            raise RuntimeError(
                f"episode.{method}() was called while episode.generate() was still running, so its place is "
                "unclear. Await the turn first, or give each branch's messages to episode.chat()."
            )
        async with self._lock:
            yield

    @property
    def _is_generating(self) -> bool:
        return self._generating is not None and not self._generating.cancelling()
