"""An episode's tokens, and the rule that only one call at a time may add to them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from areal_bus.engines.protocol import Completion
from areal_bus.records import NOT_SAMPLED


class Transcript:
    """All that follows the prompt: the ids as they were sampled, with their logprobs and versions."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self._lock = asyncio.Lock()
        self._generating: asyncio.Task[object] | None = None
        self._closed = False

    def add_sampled(self, completion: Completion) -> None:
        self.ids += completion.ids
        self.logprobs += completion.logprobs
        self.versions += completion.versions

    def put_given(self, ids: list[int], start: int) -> None:
        """Put tokens that the model did not sample in place of any from `start` on."""
        self.ids[start:] = ids
        self.logprobs[start:] = [0.0] * len(ids)
        self.versions[start:] = [NOT_SAMPLED] * len(ids)

    @asynccontextmanager
    async def extending(self, method: str) -> AsyncIterator[None]:
        """Calls take turns in the order in which they were made, but none may overlap a `generate`."""
        if self._closed:
            await asyncio.sleep(0)  # or a loop that swallows the error would block every other episode
            raise RuntimeError(f"episode.{method}() was called after its workflow had returned.")
        if self._generating and not self._generating.cancelling():
            raise RuntimeError(
                f"episode.{method}() was called while episode.generate() was still running. An episode is "
                "one sequence of tokens, so await each turn before the next call. For more answers to a "
                "task, raise rollout.group_size."
            )
        task = asyncio.current_task()
        if method == "generate":
            self._generating = task
        try:
            async with self._lock:
                yield
        finally:
            if self._generating is task:
                self._generating = None

    def close(self) -> None:
        """A turn that the workflow left running would only waste the engine's time."""
        self._closed = True
        if self._generating:
            self._generating.cancel()
