"""The kinds of work that a worker can hold a lease on."""

from typing import NamedTuple

from areal_bus.events import Grade, Reply, Score, ScoreTokens, TokenScores
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.evaluation import EvalTask
from areal_bus.schedule.hosting import Guest


class Grading(NamedTuple):
    """What a generator asks of a reward worker, or of a teacher."""

    generator: str
    request: Grade | ScoreTokens

    def failure(self, deaths: int) -> Reply:
        """The generator's reply, once it has killed that many workers."""
        key = self.request.key
        if isinstance(self.request, ScoreTokens):
            return TokenScores(key=key, error=f"{deaths} teachers died while scoring this group")
        return Score(key=key, error=f"{deaths} reward workers died while grading this answer")


Work = Slot | EvalTask | Grading | Guest
