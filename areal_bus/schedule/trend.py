"""Telling a real fall in a metric from its noise."""

import math
import statistics
from collections import deque
from itertools import pairwise

WINDOW = 8  # steps
# Of the mean change from one step to the next.
_CLEAR_OF_NOISE = 3.5
_NOISE_STEPS = 50  # over which that change is averaged


class Trend:
    """Compares the median of the latest steps with the best such median so far."""

    def __init__(self, share: float) -> None:
        self.best = self.level = -math.inf
        self.has_fallen = False
        self._share = share  # of the best level, that a fall must lose
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._noise_at_best = self._noise = 0.0
        self._steps = 0

    def add(self, value: float) -> None:
        if self._recent:
            weight = 1 / min(self._steps, _NOISE_STEPS)
            self._noise += weight * (abs(value - self._recent[-1]) - self._noise)
        self._recent.append(value)
        self._steps += 1
        if self._steps < WINDOW:
            return
        self.level = statistics.median(self._recent)
        if self.level > self.best:
            changes = [abs(after - before) for before, after in pairwise(self._recent)]
            self.best, self._noise_at_best = self.level, max(sum(changes) / len(changes), self._noise)
        noise = max(self._noise_at_best, self._noise)
        limit = max(self._share * abs(self.best), _CLEAR_OF_NOISE * noise)
        # A level that hovers at the limit would otherwise be announced again and again.
        self.has_fallen = self.best - self.level > (limit / 2 if self.has_fallen else limit)
