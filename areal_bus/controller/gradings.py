"""Answers on their way from a generator to a reward worker or a teacher, counted in bytes."""

from collections import OrderedDict
from dataclasses import dataclass

import structlog

from areal_bus.bus.offers import size_of
from areal_bus.events import Grade, Reply, ScoreTokens
from areal_bus.schedule.dispatch import Dispatcher, Grading

log = structlog.get_logger()
_OVERHEAD_BYTES = 1500  # of Python's objects for one grading or score
_SHORT_ROW = 200  # characters, which are not worth sharing


@dataclass
class _Row:
    columns_json: str
    users: int = 0


class Gradings:
    """Shares `max_bytes` between gradings, results that are still on the bus, and recent scores.

    It refuses nothing. The hub asks `can_hold` before it lets a generator send more.
    """

    def __init__(self, dispatcher: Dispatcher, max_bytes: int) -> None:
        self.held_bytes = 0
        self.travelling_bytes = max_bytes // 4
        self._max_score_bytes = max_bytes // 16
        self._max_held_bytes = max_bytes - self.travelling_bytes - self._max_score_bytes
        self._dispatcher = dispatcher
        self._held: dict[str, tuple[int, _Row]] = {}
        self._rows: dict[str, _Row] = {}
        self._scores: OrderedDict[str, tuple[int, str, Reply]] = OrderedDict()
        self._score_bytes = 0
        self._has_warned = False

    def can_hold(self, size: int) -> bool:
        """A grading of any size can be held alone."""
        if not self._held or self.held_bytes + size <= self._max_held_bytes:
            return True
        if not (self._dispatcher.to_grade or self._dispatcher.to_score or self._has_warned):
            self._has_warned = True
            log.warning(
                "answers wait in their generators although a reward worker has room, because those being "
                "graded fill the controller's memory. If grading holds the run up, raise buffer.memory_mb."
            )
        return False

    def receive(self, generator: str, request: Grade | ScoreTokens) -> Reply | None:
        """The score, if the request is a repeat of one that has just been graded."""
        if (recent := self._scores.get(request.key)) and recent[1] == generator:
            return recent[2]
        if request.key not in self._held:
            self._hold(request)
        # A row's tests can take megabytes, so all answers to it share one copy.
        shared = self._held[request.key][1].columns_json
        if len(shared) > _SHORT_ROW:
            request = request.model_copy(update={"columns_json": shared})
        self._dispatcher.queue_grading(Grading(generator, request))
        return None

    def finish(self, grading: Grading, score: Reply) -> None:
        size, row = self._held.pop(grading.request.key)
        self.held_bytes -= size
        row.users -= 1
        if not row.users:
            self.held_bytes -= size_of(self._rows.pop(row.columns_json).columns_json)
        self._remember(grading.generator, score)

    def _hold(self, request: Grade | ScoreTokens) -> None:
        columns_json = request.columns_json if isinstance(request, Grade) else ""
        row_bytes = size_of(columns_json)
        if not (row := self._rows.get(columns_json)):
            row = self._rows[columns_json] = _Row(columns_json)
            self.held_bytes += row_bytes
        row.users += 1
        size = size_of(request) - row_bytes + _OVERHEAD_BYTES
        self._held[request.key] = size, row
        self.held_bytes += size

    def _remember(self, generator: str, score: Reply) -> None:
        size = size_of(score) + _OVERHEAD_BYTES
        if former := self._scores.pop(score.key, None):
            self._score_bytes -= former[0]
        self._scores[score.key] = size, generator, score
        self._score_bytes += size
        while self._score_bytes > self._max_score_bytes:
            self._score_bytes -= self._scores.popitem(last=False)[1][0]
