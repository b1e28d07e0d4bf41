"""Matching work to workers, and taking it back from those who lose it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from areal_bus.events import Grade
from areal_bus.records import Role
from areal_bus.schedule.balancing import balance, lend_to_stragglers
from areal_bus.schedule.buffer import Buffer, Release, Slot
from areal_bus.schedule.deaths import Deaths, subject
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.hosting import Guest, Hosting
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.starting import Starting
from areal_bus.schedule.work import Grading as Grading
from areal_bus.schedule.work import Work as Work
from areal_bus.schedule.workers import Worker, Workers


class Dispatcher:
    def __init__(
        self,
        buffer: Buffer,
        workers: Workers[Work],
        evaluations: Evaluations,
        group_size: int,
        max_attempts: int = 3,
        lengths: Lengths | None = None,
    ) -> None:
        self.buffer = buffer
        self.workers = workers
        self.evaluations = evaluations
        self.to_grade: OrderedDict[str, Grading] = OrderedDict()
        self.to_score: OrderedDict[str, Grading] = OrderedDict()  # for teachers
        self.lengths = lengths or Lengths(None, lambda _: None)
        self.hosting = Hosting(workers, self.lengths)
        self.deaths = Deaths(self.hosting, max_attempts)
        self._starting = Starting(
            buffer, workers, evaluations, self.hosting, self.deaths, self.lengths, group_size
        )
        self.waiting, self.admitted_early = self._starting.waiting, self._starting.admitted_early
        self._group_size = group_size

    def queue_grading(self, grading: Grading) -> None:
        if not self.workers.holder(grading.request.key):
            self._queue_of(grading)[grading.request.key] = grading

    def assignments(self) -> Iterator[tuple[str, Work]]:
        """Lease out all the work that may start now."""
        yield from self.grading_assignments()
        yield from self._eval_tasks()
        yield from self._starting.assignments()

    def grading_assignments(self) -> Iterator[tuple[str, Work]]:
        """All that a grading's arrival or end can make possible."""
        yield from self._gradings(self.to_grade, "reward")
        yield from self._gradings(self.to_score, "teacher")

    def settle(self, name: str, lease: str, kind: type | tuple[type, ...]) -> Work | None:
        if work := self.workers.settle(name, lease, kind):
            worker = self.workers.by_name[name]
            worker.delivered.add(lease)
            if isinstance(work, Slot):
                self.hosting.note_last_answers(work, worker)
            self._forget(work)
        return work

    def expect(self, name: str, slot: Slot, within_s: float) -> None:
        """A group from before the controller's restart."""
        self.workers.expect(name, slot.lease, slot, self._group_size, within_s)
        self.hosting.expect(slot, self._group_size)

    def blame(self, lost: Iterable[Work], dead: Worker[Work] | None = None) -> list[Work]:
        """Count a crash against each piece of work. Returns those that have no attempts left."""
        exhausted = self.deaths.blame(lost, dead)
        for work in exhausted:
            self._forget(work)
        return exhausted

    def take_back(self, lost: Iterable[Work]) -> list[Slot]:
        """Queue lost work again. Returns the groups among it."""
        slots = []
        for work in lost:
            match work:
                case Slot():
                    slots.append(work)
                case Guest():
                    self.hosting.lose(work)
                case EvalTask():
                    if not self.hosting.can_continue(work):
                        self.hosting.forget(work)
                    self.evaluations.retry(work)
                case Grading():
                    self.queue_grading(work)
                    self._queue_of(work).move_to_end(work.request.key, last=False)  # it may crash workers
        self._starting.take_back(slots)
        return slots

    def release(self) -> Release | None:
        release = self.buffer.release()
        for slot in release.overdue if release else ():
            if holder := self.workers.holder(slot.lease):
                self.workers.settle(holder.name, slot.lease)
            elif slot in self.waiting:
                self.waiting.remove(slot)
            self._forget(slot)
        return release

    def balance(self) -> None:
        """Call it once a heartbeat. While there is new work, that evens out the generators at no cost."""
        for worker in self.workers.of("generator"):
            worker.pace.sample()
        has_new_work = self.waiting or self.buffer.has_room(self.buffer.released - 1)
        if not has_new_work and self.evaluations.version is None:
            oldest = self.buffer.running.oldest_first(below=min(self.buffer.running.counts(), default=0) + 1)
            lend_to_stragglers(self.workers, self.hosting, self.lengths, oldest)
            balance(self.workers, self.hosting, self.lengths)

    def _forget(self, work: Work) -> None:
        self.deaths.forget(work)
        if isinstance(work, Slot | EvalTask):
            self.hosting.forget(work)

    def _queue_of(self, grading: Grading) -> OrderedDict[str, Grading]:
        return self.to_grade if isinstance(grading.request, Grade) else self.to_score

    def _gradings(self, queue: OrderedDict[str, Grading], role: Role) -> Iterator[tuple[str, Work]]:
        while queue:
            alone = self.deaths.runs_alone(next(iter(queue)))
            if not (worker := self.workers.find_room(role, 1, alone)):
                return
            lease, grading = queue.popitem(last=False)
            self.workers.grant(worker, lease, grading, 1, alone)
            yield worker.name, grading

    def _eval_tasks(self) -> Iterator[tuple[str, Work]]:
        samples = self.evaluations.samples
        while eval_tasks := self.evaluations.unassigned():
            alone = self.deaths.runs_alone(subject(eval_tasks[0]))
            if not (worker := self.workers.find_room("generator", samples, alone, self._can_evaluate)):
                return
            eval_task = eval_tasks.popleft()
            self.hosting.start(eval_task, samples, worker, alone)
            yield worker.name, eval_task

    def _can_evaluate(self, worker: Worker[Work]) -> bool:
        return worker.version == self.evaluations.version
