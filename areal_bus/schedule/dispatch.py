"""Matching work to workers, and taking it back from those who lose it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from areal_bus.events import Grade, Reply, Score, ScoreTokens, TokenScores
from areal_bus.records import Role
from areal_bus.schedule.buffer import Buffer, Release, Slot
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.workers import Worker, Workers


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


Work = Slot | EvalTask | Grading


class Dispatcher:
    def __init__(
        self,
        buffer: Buffer,
        workers: Workers[Work],
        evaluations: Evaluations,
        group_size: int,
        max_attempts: int = 3,
    ) -> None:
        self.buffer = buffer
        self.workers = workers
        self.evaluations = evaluations
        self.to_grade: OrderedDict[str, Grading] = OrderedDict()
        self.to_score: OrderedDict[str, Grading] = OrderedDict()  # for teachers
        self._group_size = group_size
        self._max_attempts = max_attempts
        self._deaths: Counter[Hashable] = Counter()  # of workers, by what they were working on

    def queue_grading(self, grading: Grading) -> None:
        if not self.workers.holder(grading.request.key):
            self._queue_of(grading)[grading.request.key] = grading

    def _queue_of(self, grading: Grading) -> OrderedDict[str, Grading]:
        return self.to_grade if isinstance(grading.request, Grade) else self.to_score

    def assignments(self) -> Iterator[tuple[str, Work]]:
        """Lease out all the work that may start now."""
        yield from self.grading_assignments()
        yield from self._eval_tasks()
        yield from self._groups()

    def settle(self, name: str, lease: str, kind: type | tuple[type, ...]) -> Work | None:
        if work := self.workers.settle(name, lease, kind):
            self.workers.by_name[name].delivered.add(lease)
            self._deaths.pop(_subject(work), None)
        return work

    def blame(self, lost: Iterable[Work]) -> list[Work]:
        """Count a crash against each piece of work. Returns those that have no attempts left."""
        exhausted = []
        for work in lost:
            self._deaths[_subject(work)] += 1
            if self._deaths[_subject(work)] >= self._max_attempts:
                del self._deaths[_subject(work)]
                exhausted.append(work)
        return exhausted

    def take_back(self, lost: Iterable[Work]) -> list[Slot]:
        """Queue lost work again. Returns the groups among it."""
        slots = []
        for work in lost:
            match work:
                case Slot():
                    self.buffer.retry(work)
                    slots.append(work)
                case EvalTask():
                    self.evaluations.retry(work)
                case Grading():
                    self.queue_grading(work)
                    self._queue_of(work).move_to_end(work.request.key, last=False)  # it may crash workers
        return slots

    def release(self) -> Release | None:
        release = self.buffer.release()
        for slot in release.overdue if release else ():
            if holder := self.workers.holder(slot.lease):
                self.workers.settle(holder.name, slot.lease)
        return release

    def _find_room(
        self,
        role: Role,
        subject: Hashable,
        weight: int,
        suits: Callable[[Worker[Work]], bool] = lambda _: True,
    ) -> tuple[Worker[Work], int] | None:
        """A worker, and how much of its capacity the work takes.

        A task's last attempt takes all of it, so that a crash is not blamed on other tasks.
        """
        if not (worker := self.workers.least_loaded(role, weight, suits)):
            return None
        if 0 < self._deaths[subject] == self._max_attempts - 1:
            return None if worker.load else (worker, worker.capacity)
        return worker, weight

    def grading_assignments(self) -> Iterator[tuple[str, Work]]:
        """All that a grading's arrival or end can make possible."""
        yield from self._gradings(self.to_grade, "reward")
        yield from self._gradings(self.to_score, "teacher")

    def _gradings(self, queue: OrderedDict[str, Grading], role: Role) -> Iterator[tuple[str, Work]]:
        while queue and (room := self._find_room(role, next(iter(queue)), 1)):
            worker, weight = room
            lease, grading = queue.popitem(last=False)
            self.workers.grant(worker, lease, grading, weight)
            yield worker.name, grading

    def _eval_tasks(self) -> Iterator[tuple[str, Work]]:
        samples = self.evaluations.samples
        while (eval_tasks := self.evaluations.unassigned()) and (
            room := self._find_room("generator", _subject(eval_tasks[0]), samples, self._can_evaluate)
        ):
            worker, weight = room
            eval_task = eval_tasks.popleft()
            self.workers.grant(worker, eval_task.lease, eval_task, weight)
            yield worker.name, eval_task

    def _groups(self) -> Iterator[tuple[str, Work]]:
        evaluating = bool(self.evaluations.unassigned())

        def may_start(worker: Worker[Work]) -> bool:
            # Small groups must not keep taking the room that an evaluation's larger ones wait for.
            if worker.version is None or (evaluating and self._can_evaluate(worker)):
                return False
            return self.buffer.has_room(worker.version)

        while self.buffer.has_room(self.buffer.released) and (
            room := self._find_room("generator", self.buffer.upcoming, self._group_size, may_start)
        ):
            worker, weight = room
            assert worker.version is not None
            slot = self.buffer.admit(worker.version)
            self.workers.grant(worker, slot.lease, slot, weight)
            yield worker.name, slot

    def _can_evaluate(self, worker: Worker[Work]) -> bool:
        return worker.version == self.evaluations.version


def _subject(work: Work) -> Hashable:
    """What stays the same from one attempt to the next."""
    match work:
        case Slot():
            return work.position
        case EvalTask():
            return work._replace(attempt=0)
        case Grading():
            return work.request.key
