"""How many devices should train, judged from the steps that have just run.

A step takes as long as its slower side, and each side is taken to speed up in proportion to its devices.
That is only roughly true, so every change is checked against the pace that follows it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_AIM = 0.93  # of its time that the trainer should be busy; too few ranks cost far more than too many
_SATURATED = 0.97
_HELD_BACK = 0.2  # of the time, before generators count as having something to spare
_GENERATING = 0.6  # below this, a trainer that waits is waiting for something else, such as rewards
_LEAST_GAIN = 0.02
_LEAST_GAIN_OVER_LENDING = 0.15  # a waiting trainer's devices generate already
_TRUST = 0.5  # the share of a predicted gain that must repay the change
_SLOWER = 0.93  # a change that leaves less of the pace than this is undone
_AMPLE = 0.75  # a trainer that is less busy than this has not slowed the run by shrinking
_SETTLED_PERIODS = 12  # after these, a change in the other direction no longer lengthens the periods
_MARGINS = (
    0.0,
    0.06,
    0.12,
    0.18,
)  # what the first reversal must gain beyond the least, the second, and so on


class Measured(NamedTuple):
    """One step, or several added up. The last three are averages over generators, in seconds."""

    seconds: float  # since the step before
    tokens: int
    training_s: float
    generating_s: float  # with at least one answer to work on
    full_s: float  # `seconds` times the share of their slots in use
    held_back_s: float  # with room for work that the staleness bound or the buffer's size did not admit

    @staticmethod
    def total(steps: Sequence["Measured"]) -> "Measured":
        return Measured._make(map(sum, zip(*steps, strict=True)))

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds

    def share(self, seconds: float) -> float:
        return min(seconds / self.seconds, 1.0)


NOTHING = Measured(0, 0, 0, 0, 0, 0)


class Change(NamedTuple):
    ranks: int
    reason: str
    gain: float = 0.0  # predicted, as a share of today's pace


class _Trial(NamedTuple):
    """A change whose effect has not been measured yet."""

    change: Change
    old_ranks: int
    old_tokens_per_s: float
    undoes: bool


class Rebalancer:
    """Steps are judged in periods, and a change needs two in a row that agree.

    `splits` gives the number of generators for each number of ranks that is allowed. `depth` is how many
    batches can be under way, η + 1, and `change_s` a first guess at the time that a change loses.
    """

    def __init__(
        self, splits: Mapping[int, int], ranks: int, depth: int, change_s: float, lends: bool = False
    ) -> None:
        self.splits, self.ranks, self.change_s, self.lends = splits, ranks, change_s, lends
        self._depth = depth
        self._patience = 1  # doubles with each reversal, so that they die out whatever their cause
        self._bars = {True: 0.0, False: 0.0}  # predicted gains that proved false, for more ranks and fewer
        self._fullest = 1.0  # how full generators were when they last set the pace
        self._grew: bool | None = None
        self._reversals = 0
        self._trial: _Trial | None = None
        self.start_over(ranks)

    def start_over(self, ranks: int, change_s: float | None = None) -> None:
        """Call it when a team has started, with the time that was lost if that was for a change."""
        if self._trial and self._trial.change.ranks != ranks:
            self._trial = None
        self.ranks = ranks
        self.change_s = self.change_s if change_s is None else change_s
        self._to_skip = self._depth  # their groups were generated under the split before
        self._so_far, self._count = NOTHING, 0  # of the period that is under way
        self._last_period: Measured | None = None
        self._periods = 0

    def observe(self, step: Measured, steps_left: int) -> Change | None:
        """After a change, call `start_over` before the next step."""
        if self._to_skip:
            self._to_skip -= 1
            return None
        period, count = Measured.total([self._so_far, step]), self._count + 1
        self._so_far, self._count = period, count
        if count < max(self._depth, 2) * self._patience or period.seconds <= self.change_s * self._patience:
            return None
        earlier, self._last_period = self._last_period, period
        self._so_far, self._count = NOTHING, 0
        self._periods += 1
        if self._periods == _SETTLED_PERIODS:
            self._patience = max(self._patience // 2, 1)
        if not earlier:
            return None
        both = Measured.total([earlier, period])
        if all(span.share(span.training_s) < _SATURATED and span.full_s for span in (earlier, period)):
            self._fullest = max(span.share(span.full_s) for span in (earlier, period))
        undoing = self._judge_the_last_change(both)
        change = undoing or self._agreed(earlier, period, both)
        seconds_left = steps_left * period.seconds / count
        if not change or seconds_left * _TRUST * change.gain / (1 + change.gain) <= self.change_s:
            return None
        grows = change.ranks > self.ranks
        if self._grew == (not grows):
            self._reversals += 1
            self._patience *= 2 if self._periods < _SETTLED_PERIODS else 1
        self._grew, self._trial = grows, _Trial(change, self.ranks, period.tokens_per_s, bool(undoing))
        return change

    def _judge_the_last_change(self, now: Measured) -> Change | None:
        trial, self._trial = self._trial, None
        if not trial or not (trial.old_tokens_per_s and now.tokens):
            return None
        grew, pace = self.ranks > trial.old_ranks, now.tokens_per_s / trial.old_tokens_per_s
        if trial.undoes:
            if pace < 1:  # so it was the work that had become slower, and not the split
                self._bars[not grew] = 0.0
            return None
        if not grew and self._depth > 1 and now.share(now.training_s) < _AMPLE:
            return None
        self._bars[grew] = trial.change.gain if pace < 1 + trial.change.gain / 10 else 0.0
        if pace >= _SLOWER or trial.old_ranks not in self.splits:
            return None
        paces = f"from {trial.old_tokens_per_s:,.0f} to {now.tokens_per_s:,.0f} tokens a second"
        return Change(trial.old_ranks, f"the last change slowed the run {paces}", 1 / pace - 1)

    def _agreed(self, *spans: Measured) -> Change | None:
        """The last span's change, if every span asks for one in the same direction."""
        changes = [change for span in spans if (change := self._best(span))]
        is_agreed = len(changes) == len(spans) and len({change.ranks > self.ranks for change in changes}) == 1
        return changes[-1] if is_agreed else None

    def _best(self, span: Measured) -> Change | None:
        training, generating = span.share(span.training_s), span.share(span.generating_s)
        held_back, full = span.share(span.held_back_s), span.share(span.full_s)
        if self._depth == 1:
            needed, allowed = generating, list(self.splits)
            reason = f"the two sides take turns: {training:.0%} training and {generating:.0%} generating"
        elif training >= _SATURATED and held_back >= _HELD_BACK:
            # An engine that is half full makes well over half of its tokens.
            needed = math.sqrt(generating * min(full / self._fullest, 1))
            allowed = [ranks for ranks in self.splits if ranks > self.ranks]
            allowed = [ranks for ranks in allowed if ranks <= max(2 * self.ranks, min(allowed))]
            reason = (
                f"the trainer was busy {training:.0%} of the time, while generators were {full:.0%} full "
                f"and held back for {held_back:.0%}"
            )
        elif training < _AIM and generating >= _GENERATING:
            needed, allowed = generating, [ranks for ranks in self.splits if ranks < self.ranks]
            reason = (
                f"the trainer waited {1 - training:.0%} of the time, while generators were busy for "
                f"{generating:.0%} and {full:.0%} full"
            )
        else:
            return None
        if not allowed or self.ranks not in self.splits:
            return None

        def step_time(ranks: int, aim: float = 1.0) -> float:
            """As a share of today's. What neither side accounts for stays as it is."""
            sides = training * self.ranks / ranks, needed * self.splits[self.ranks] / self.splits[ranks]
            if self._depth == 1:
                return 1 + sum(sides) - training - needed
            return 1 + max(sides[0] / aim, sides[1]) - max(training, needed)

        best = min(allowed, key=lambda ranks: step_time(ranks, _AIM))
        gain, grows = 1 / step_time(best) - 1, best > self.ranks
        least = _LEAST_GAIN_OVER_LENDING if self.lends and not grows else _LEAST_GAIN
        if self._grew == (not grows):
            least += _MARGINS[min(self._reversals, len(_MARGINS) - 1)]
        return Change(best, reason, gain) if gain > least + 1.5 * self._bars[grows] else None
