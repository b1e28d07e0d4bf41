"""Deciding from skipped updates that a run has diverged."""


class Divergence(Exception):
    def __init__(self, version: int, reason: str) -> None:
        super().__init__(version, reason)
        self.version = version  # the oldest whose weights may be at fault
        self.reason = reason


class SkippedUpdates:
    """The updates that have been skipped since the last one was made.

    No checkpoint is written while there are any. So a restart finds none, and its replay counts them again.
    """

    def __init__(self, limit: int) -> None:
        self.count = 0
        self._limit = limit
        self._updated_at: int | None = None  # the step of the last update that this process made
        self._first_step = self._last_step = 0

    def note(self, step: int, skipped: bool) -> None:
        if not skipped:
            self.count, self._updated_at = 0, step
            return
        if not self.count:
            self._first_step = step
        self.count, self._last_step = self.count + 1, step

    def require_few(self) -> None:
        """One bad batch may spoil all the updates of its step, so one step is never enough."""
        if self.count >= self._limit and self._last_step > self._first_step:
            raise self._divergence(f"{self.count} updates in a row")

    def require_an_update(self) -> None:
        """At the end of a run that this process has trained from its first step."""
        if self.count and self._updated_at is None:
            raise self._divergence("all updates")

    def _divergence(self, which: str) -> Divergence:
        first, last = self._first_step, self._last_step
        steps = f"from step {first} to step {last}" if last > first else f"in step {last}"
        return Divergence(
            first if self._updated_at == first else first - 1,
            f"{which}, {steps}, were skipped because the loss or the gradient was not finite.",
        )
