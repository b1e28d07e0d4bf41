"""How long answers are expected to be, in sampled tokens."""

from collections.abc import Callable

from areal_bus.schedule.buffer import Slot

_RECENT_ANSWERS = 256


class Lengths:
    """`of_task` gives the mean length from the task's earlier epochs, if it has had any."""

    def __init__(self, long_tokens: int | None, of_task: Callable[[Slot], float | None]) -> None:
        self.of_task = of_task
        self._long_tokens = long_tokens
        self.mean, self._count = 0.0, 0

    @property
    def are_long(self) -> bool:
        """Short answers end before it could pay to reorder or move them."""
        return self.is_long(self.mean)

    def is_long(self, tokens: float) -> bool:
        return self._long_tokens is not None and tokens >= self._long_tokens

    def note(self, tokens: int) -> None:
        self._count = min(self._count + 1, _RECENT_ANSWERS)
        self.mean += (tokens - self.mean) / self._count
