"""Which work a worker's crash counts against, and when that work is given up."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.evaluation import EvalTask
from areal_bus.schedule.hosting import Guest, Hosting
from areal_bus.schedule.work import Grading, Work
from areal_bus.schedule.workers import Worker


@dataclass
class _Record:
    counted: int = 0
    lengths: dict[int, int] = field(default_factory=dict)  # the most that each answer had at any crash


def subject(work: Work) -> Hashable:
    """What stays the same from one attempt to the next."""
    match work:
        case Slot():
            return work.position
        case EvalTask():
            return work._replace(attempt=0)
        case Grading():
            return work.request.key
        case Guest():
            return work


class Deaths:
    """A crash does not count against a group that has advanced since its last one.

    Nor does a host's crash. The answer goes home, and if it is the cause, its owner's crash then counts.
    """

    def __init__(self, hosting: Hosting, max_attempts: int) -> None:
        self.excused = 0  # A supervisor takes these for progress, or it could give up before we do.
        self._hosting, self._max_attempts = hosting, max_attempts
        self._records: dict[Hashable, _Record] = {}

    def against(self, subject: Hashable) -> int:
        return record.counted if (record := self._records.get(subject)) else 0

    def runs_alone(self, subject: Hashable) -> bool:
        """A task's last attempt takes a whole worker, so that a crash is not blamed on other tasks."""
        return 0 < self.against(subject) == self._max_attempts - 1

    def blame(self, lost: Iterable[Work], dead: Worker[Work] | None) -> list[Work]:
        """Returns the work that has no attempts left."""
        exhausted: list[Work] = []
        is_excused = False
        for work in lost:
            if isinstance(work, Guest):
                self._hosting.note_crash(work, dead.lengths.get(work.lease, 0) if dead else 0)
                is_excused = True
                continue
            record = self._records.setdefault(subject(work), _Record())
            if self._has_advanced(work, record, dead):
                is_excused = True
            else:
                record.counted += 1
                if record.counted >= self._max_attempts:
                    exhausted.append(work)
        self.excused += is_excused
        return exhausted

    def forget(self, work: Work) -> None:
        self._records.pop(subject(work), None)

    def _has_advanced(
        self, work: Slot | EvalTask | Grading, record: _Record, dead: Worker[Work] | None
    ) -> bool:
        """Whether any answer is longer than at each earlier crash, and can go on from there."""
        group = None if isinstance(work, Grading) else self._hosting.group_of(work)
        if not group or not group.has_saved_tokens:
            return False
        lengths = self._hosting.running_lengths(group, dead) | group.ended
        longer = {n: tokens for n, tokens in lengths.items() if tokens > record.lengths.get(n, 0)}
        record.lengths |= longer
        return bool(longer)
