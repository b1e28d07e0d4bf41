"""Writing versions and checkpoints in another thread, while the next step's passes run.

Only an optimizer update changes the weights and Adam's state. So a write needs no copy of them, provided
that the next update waits for it.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Write = Callable[[], Any]


class Writes:
    def __init__(self, device: torch.device) -> None:
        self.before_update: Callable[[], None] = lambda: None
        """Whoever defers a write sets this to wait for it."""
        self._device = device
        self._deferred: list[Write] | None = None

    def run(self, write: Callable[[], T]) -> T | None:
        """`write` must hold its tensors, not the model's modules, whose weights FSDP swaps in each pass."""
        if self._deferred is None:
            return write()
        self._deferred.append(write)
        return None

    def defer(self, method: Callable[..., object], *arguments: Any) -> Write:
        """Call `Learner.publish` or `Learner.save`, but return the writing for another thread to do."""
        self._deferred = []
        try:
            method(*arguments)
            (write,) = self._deferred
        finally:
            self._deferred = None
        if self._device.type != "cuda":
            return write
        return partial(_on_stream, self._stream, torch.cuda.current_stream().record_event(), write)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()


def _on_stream(stream: torch.cuda.Stream, updated: torch.cuda.Event, write: Write) -> Any:
    """On the step's stream, each copy to the host would wait for its kernels, and hold up later ones."""
    stream.wait_event(updated)
    with torch.cuda.stream(stream):
        result = write()
    stream.synchronize()  # or the next update could overtake a read
    return result
