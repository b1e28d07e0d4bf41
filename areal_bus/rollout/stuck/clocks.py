"""How long the user's code has made no progress, leaving out the time that is not its fault."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class LoopTime:
    """What all the clocks of an event loop share."""

    taken_s: float = 0.0  # by the user's code, in steps that have ended
    running: tuple["IdleClock", float] | None = None  # whose step has the loop, and since when
    waits: int = 0
    progressed_at: float = field(default_factory=time.monotonic)  # of any of them, by `now`

    def now(self) -> float:
        """A time that stands still while the user's code has the loop."""
        running = self.running
        return (running[1] if running else time.monotonic()) - self.taken_s


class IdleClock:
    """It stands still while another's code has the loop, and while its own waits for us or for a lock."""

    def __init__(self, shared: LoopTime) -> None:
        self._shared = shared
        self._own_s = 0.0  # its part of `taken_s`
        self._waits = self._queued = 0
        self._progressed_at = self._queued_at = self._now()

    @property
    def is_queued(self) -> bool:
        return self._queued > 0

    @property
    def idle_s(self) -> float:
        """Behind a lock, it is idle only for as long as everyone is, as in a deadlock."""
        shared = self._shared
        if self._waits or (self._queued and shared.waits):
            return 0.0
        return shared.now() - shared.progressed_at if self._queued else self._now() - self._progressed_at

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The end of the wait is progress."""
        self._waits += 1
        self._shared.waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._shared.waits -= 1
            self._progressed_at, self._shared.progressed_at = self._now(), self._shared.now()

    def begin_step(self) -> None:
        self._shared.running = self, time.monotonic()

    def end_step(self) -> None:
        seconds = self._step_s()
        self._shared.taken_s += seconds
        self._own_s += seconds
        self._shared.running = None

    def join_queue(self) -> None:
        if not self._queued:
            self._queued_at = self._now()
        self._queued += 1

    def leave_queue(self, has_the_lock: bool) -> None:
        self._queued -= 1
        if not self._queued:
            self._progressed_at += self._now() - max(self._queued_at, self._progressed_at)
        if has_the_lock:
            self._shared.progressed_at = self._shared.now()

    def _now(self) -> float:
        return self._shared.now() + self._own_s + self._step_s()

    def _step_s(self) -> float:
        running = self._shared.running
        return time.monotonic() - running[1] if running and running[0] is self else 0.0
