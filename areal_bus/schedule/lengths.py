"""How long answers are expected to be, in sampled tokens."""

from collections.abc import Callable, Collection

from areal_bus.schedule.buffer import Slot

_RECENT_ANSWERS = 256


class Lengths:
    """`of_task` gives the mean length from the task's earlier epochs, if it has had any."""

    def __init__(self, long_tokens: int | None, of_task: Callable[[Slot], float | None]) -> None:
        self.of_task = of_task
        self._long_tokens = long_tokens
        self._mean, self._count = 0.0, 0

    @property
    def are_long(self) -> bool:
        """Short answers end before it could pay to reorder or move them."""
        return self.is_long(self._mean)

    def is_long(self, tokens: float) -> bool:
        return self._long_tokens is not None and tokens >= self._long_tokens

    def note(self, tokens: int) -> None:
        self._count = min(self._count + 1, _RECENT_ANSWERS)
        self._mean += (tokens - self._mean) / self._count

    def expected(self, earlier: float | None, ended: Collection[int], running_tokens: int) -> float:
        """A group's mean length, from its task's `earlier` mean and from its own answers so far.

        The shortest answers end first. So the tokens of running answers count too, but not their number.
        """
        return ((earlier or self._mean) + sum(ended) + running_tokens) / (1 + len(ended))
