"""Matching work to workers, and taking it back from those who lose it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from areal_bus.bus.events import Grade
from areal_bus.schedule.buffer import Buffer, Release, Slot
from areal_bus.schedule.evaluation import Evaluations, Question
from areal_bus.schedule.fleet import Fleet, Worker


class Grading(NamedTuple):
    generator: str
    request: Grade


Work = Slot | Question | Grading


class Dispatcher:
    def __init__(self, buffer: Buffer, fleet: Fleet[Work], evaluations: Evaluations, group_size: int) -> None:
        self.buffer = buffer
        self.fleet = fleet
        self.evaluations = evaluations
        self.to_grade: OrderedDict[str, Grading] = OrderedDict()
        self._group_size = group_size

    def queue_grading(self, grading: Grading) -> None:
        if not self.fleet.holder(grading.request.key):
            self.to_grade[grading.request.key] = grading

    def assignments(self) -> Iterator[tuple[str, Work]]:
        """Lease out all the work that may start now."""
        yield from self._gradings()
        yield from self._questions()
        yield from self._groups()

    def take_back(self, lost: Iterable[Work]) -> list[Slot]:
        """Queue lost work again. Returns the groups among it."""
        slots = []
        for work in lost:
            match work:
                case Slot():
                    self.buffer.retry(work)
                    slots.append(work)
                case Question():
                    self.evaluations.retry(work)
                case Grading():
                    self.queue_grading(work)
        return slots

    def release(self) -> Release | None:
        release = self.buffer.release()
        for slot in release.overdue if release else ():
            if holder := self.fleet.holder(slot.lease):
                self.fleet.settle(holder.name, slot.lease)
        return release

    def _gradings(self) -> Iterator[tuple[str, Work]]:
        while self.to_grade and (worker := self.fleet.least_loaded("reward", 1)):
            lease, grading = self.to_grade.popitem(last=False)
            self.fleet.grant(worker, lease, grading, 1)
            yield worker.name, grading

    def _questions(self) -> Iterator[tuple[str, Work]]:
        samples = self.evaluations.samples
        while (questions := self.evaluations.unassigned()) and (
            worker := self.fleet.least_loaded("generator", samples, self._can_evaluate)
        ):
            question = questions.popleft()
            self.fleet.grant(worker, question.lease, question, samples)
            yield worker.name, question

    def _groups(self) -> Iterator[tuple[str, Work]]:
        evaluating = bool(self.evaluations.unassigned())

        def may_start(worker: Worker[Work]) -> bool:
            # Small groups must not keep taking the room that an evaluation's larger ones wait for.
            if worker.version is None or (evaluating and self._can_evaluate(worker)):
                return False
            return self.buffer.has_room(worker.version)

        while self.buffer.has_room(self.buffer.released) and (
            worker := self.fleet.least_loaded("generator", self._group_size, may_start)
        ):
            assert worker.version is not None
            slot = self.buffer.admit(worker.version)
            self.fleet.grant(worker, slot.lease, slot, self._group_size)
            yield worker.name, slot

    def _can_evaluate(self, worker: Worker[Work]) -> bool:
        return worker.version == self.evaluations.version
