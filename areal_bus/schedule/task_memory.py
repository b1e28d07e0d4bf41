"""What each task's earlier groups showed: how long its answers are, and whether it gives a signal."""

from array import array
from collections import Counter, defaultdict

from areal_bus.records import all_equal
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.store.data_record import TaskKey, source_and_row
from areal_bus.store.history import Outcome

_LONGEST_STREAK = 254  # a byte holds it, and one more value for a task that has shown nothing
_LONG_STREAK = 4  # longer ones are counted with it


def outcome_of(figures: GroupFigures) -> Outcome | None:
    """None for a group with no answers.

    A group whose answers were masked for being cut off gives no signal. One that has too few rewards because
    grading failed says nothing about its task.
    """
    if not figures.answers:
        return None
    rewards = figures.rewards
    is_unknown = figures.ungraded or figures.answers < 2 or (figures.errors and len(rewards) < 2)
    tokens = figures.untrained_tokens + sum(count for _, count in figures.tokens_by_version)
    has_signal = None if is_unknown else bool(rewards) and not all_equal(rewards)
    return Outcome(has_signal, round(tokens / figures.answers, 1))


class TaskMemory:
    """Five bytes for each row of the data, however long the run."""

    def __init__(self) -> None:
        # By source, and then by row. Both are 0 until something is known, so a streak is stored plus 1.
        self._lengths: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))
        self._streaks: defaultdict[str, bytearray] = defaultdict(bytearray)
        # By source, and by the streak that a group's task had before it.
        self._groups, self._signals = Counter[tuple[str, int]](), Counter[tuple[str, int]]()

    def note(self, key: TaskKey, outcome: Outcome) -> None:
        source, row = source_and_row(key)
        lengths, streaks = self._lengths[source], self._streaks[source]
        if (missing := row + 1 - len(streaks)) > 0:
            lengths.frombytes(bytes(missing * lengths.itemsize))
            streaks.extend(bytes(missing))
        if outcome.length:
            lengths[row] = (outcome.length + (lengths[row] or outcome.length)) / 2
        if outcome.has_signal is None:
            return
        streak = self.streak(key)
        if streaks[row]:
            kind = source, min(streak, _LONG_STREAK)
            self._groups[kind] += 1
            self._signals[kind] += outcome.has_signal
        streaks[row] = 1 + (0 if outcome.has_signal else min(streak + 1, _LONGEST_STREAK))

    def length(self, key: TaskKey) -> float | None:
        """The mean of sampled tokens in an answer. The newest group counts half, because lengths drift."""
        source, row = source_and_row(key)
        lengths = self._lengths[source]
        return lengths[row] or None if row < len(lengths) else None

    def streak(self, key: TaskKey) -> int:
        """How many of the task's latest groups in a row gave no signal."""
        source, row = source_and_row(key)
        streaks = self._streaks[source]
        return max(streaks[row] - 1, 0) if row < len(streaks) else 0

    def relative_chance(self, key: TaskKey) -> float:
        """The task's chance of a signal, divided by that of a task whose latest group gave one.

        Each is the share of the source's groups that gave a signal after such a streak. A guess counts as one
        more group: that a signal is certain after a signal, and half as likely for each group without.
        """
        source, _ = source_and_row(key)
        chances: list[float] = []
        for streak in range(min(self.streak(key), _LONG_STREAK) + 1):
            guess = chances[-1] / 2 if chances else 1
            chances.append((self._signals[source, streak] + guess) / (self._groups[source, streak] + 1))
        return chances[-1] / chances[0]
