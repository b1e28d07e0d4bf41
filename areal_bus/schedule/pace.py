"""How long an answer waits for each token on one generator."""

from collections import deque

_SAMPLES = 3


class Pace:
    """It takes the best of a few heartbeats, so that the pause of a swap does not count."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_SAMPLES)
        self._best_s = 0.0
        self._heard = self._sampled = 0, 0.0
        self._samples_to_settle = 0

    @property
    def is_settled(self) -> bool:
        return self._samples_to_settle <= 0

    def token_s(self, is_idle: bool) -> float:
        """An idle generator is taken to be as fast as it has ever been. 0 if nothing is known."""
        return self._best_s if is_idle else min(self._recent, default=0.0)

    def hear(self, tokens: int, answer_s: float) -> None:
        """Both count from the generator's start. `answer_s` adds up each answer's time in the engine."""
        self._heard = tokens, answer_s

    def sample(self) -> None:
        """Call it once a heartbeat."""
        self._samples_to_settle -= 1
        tokens, seconds = self._heard[0] - self._sampled[0], self._heard[1] - self._sampled[1]
        if tokens <= 0:
            return
        self._sampled = self._heard
        if seconds > 0:
            self._recent.append(token_s := seconds / tokens)
            self._best_s = min(self._best_s or token_s, token_s)

    def disturb(self) -> None:
        """Its load has been changed on purpose, and the samples have yet to show that."""
        self._samples_to_settle = _SAMPLES
