"""Matching work to workers, and taking it back from those who lose it."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from areal_bus.events import Grade, Reply, Score, ScoreTokens, TokenScores
from areal_bus.records import Role, group_name
from areal_bus.schedule.balancing import balance, lend_to_stragglers
from areal_bus.schedule.buffer import Buffer, Release, Slot
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.hosting import Guest, Hosting, Suits
from areal_bus.schedule.lengths import Lengths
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


Work = Slot | EvalTask | Grading | Guest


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
        # Admitted, but with no generator: those that have lost theirs, and then new ones, longest first.
        self.waiting: deque[Slot] = deque()
        self.admitted_early: list[Slot] = []  # for the ledger. The caller clears it.
        self._group_size = group_size
        self._max_attempts = max_attempts
        self._deaths: Counter[Hashable] = Counter()  # of workers, by what they were working on
        self._tokens_at_death: dict[Hashable, int] = {}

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
            self._forget(work)
        return work

    def expect(self, name: str, slot: Slot, within_s: float) -> None:
        """A group from before the controller's restart."""
        self.workers.expect(name, slot.lease, slot, self._group_size, within_s)
        self.hosting.expect(slot, self._group_size)

    def blame(self, lost: Iterable[Work], dead: Worker[Work] | None = None) -> list[Work]:
        """Count a crash against each piece of work. Returns those that have no attempts left."""
        exhausted: list[Work] = []
        for work in lost:
            if isinstance(work, Guest):
                self.hosting.keep_at_home(work)
            elif not self._has_advanced(work, dead):
                self._deaths[_subject(work)] += 1
                if self._deaths[_subject(work)] >= self._max_attempts:
                    exhausted.append(work)
                    self._forget(work)
        return exhausted

    def _has_advanced(self, work: Slot | EvalTask | Grading, dead: Worker[Work] | None) -> bool:
        """Whether a group has more tokens than at any earlier death, and can go on from them."""
        group = None if isinstance(work, Grading) else self.hosting.groups.get(group_name(work.lease))
        if not group or not group.has_saved_tokens:
            return False
        tokens = sum(group.ended.values()) + self.hosting.running_tokens(group, dead)
        most = self._tokens_at_death.get(_subject(work), 0)
        self._tokens_at_death[_subject(work)] = max(most, tokens)
        return tokens > most

    def _forget(self, work: Work) -> None:
        self._deaths.pop(_subject(work), None)
        self._tokens_at_death.pop(_subject(work), None)
        if isinstance(work, Slot | EvalTask):
            self.hosting.forget(work)

    def take_back(self, lost: Iterable[Work]) -> list[Slot]:
        """Queue lost work again. Returns the groups among it."""
        slots = []
        for work in lost:
            match work:
                case Slot() if self.hosting.can_continue(work):
                    self.waiting.appendleft(work)  # with its version, which its tokens still have
                    slots.append(work)
                case Slot():
                    self.hosting.forget(work)
                    self.buffer.retry(work)
                    slots.append(work)
                case Guest():
                    self.hosting.lose(work)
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

    def _find_room(
        self,
        role: Role,
        subject: Hashable,
        weight: int,
        suits: Callable[[Worker[Work]], bool] = lambda _: True,
    ) -> Worker[Work] | None:
        worker = self.workers.least_loaded(role, weight, suits)
        return None if worker and worker.leases and self._runs_alone(subject) else worker

    def _runs_alone(self, subject: Hashable) -> bool:
        """A task's last attempt takes a whole worker, so that a crash is not blamed on other tasks."""
        return 0 < self._deaths[subject] == self._max_attempts - 1

    def grading_assignments(self) -> Iterator[tuple[str, Work]]:
        """All that a grading's arrival or end can make possible."""
        yield from self._gradings(self.to_grade, "reward")
        yield from self._gradings(self.to_score, "teacher")

    def _gradings(self, queue: OrderedDict[str, Grading], role: Role) -> Iterator[tuple[str, Work]]:
        while queue and (worker := self._find_room(role, next(iter(queue)), 1)):
            lease, grading = queue.popitem(last=False)
            self.workers.grant(worker, lease, grading, worker.capacity if self._runs_alone(lease) else 1)
            yield worker.name, grading

    def _eval_tasks(self) -> Iterator[tuple[str, Work]]:
        samples = self.evaluations.samples
        while (eval_tasks := self.evaluations.unassigned()) and (
            worker := self._find_room("generator", _subject(eval_tasks[0]), samples, self._can_evaluate)
        ):
            eval_task = eval_tasks.popleft()
            self.hosting.start(eval_task, samples, worker, self._runs_alone(_subject(eval_task)))
            yield worker.name, eval_task

    def _groups(self) -> Iterator[tuple[str, Work]]:
        while self.waiting or self.buffer.has_room(self.buffer.released):
            position = self.waiting[0].position if self.waiting else self.buffer.upcoming
            spreads = self.hosting.spreads and not self._deaths[position]
            size = self._group_size
            owner = (
                self._find_owner()
                if spreads
                else self._find_room("generator", position, size, self._may_start)
            )
            if not owner:
                return
            assert owner.version is not None
            slot = self._take_next(owner.version)
            group = self.hosting.start(slot, size, owner, self._runs_alone(slot.position))
            group.task_length = self.lengths.of_task(slot)
            if spreads:
                self.hosting.spread(group, self._is_as_new_as(owner.version))
            yield owner.name, slot

    def _is_as_new_as(self, version: int) -> Suits:
        return lambda worker: self._takes_groups(worker) and (worker.version or 0) >= version

    def _takes_groups(self, worker: Worker[Work]) -> bool:
        # Small groups must not keep taking the room that an evaluation's larger ones wait for.
        must_evaluate = self._can_evaluate(worker) and self.evaluations.unassigned() and not worker.borrows
        return worker.version is not None and worker.capacity > 0 and not must_evaluate

    def _may_start(self, worker: Worker[Work]) -> bool:
        if self.waiting:
            return self._is_as_new_as(self.waiting[0].version)(worker)
        return self._takes_groups(worker) and self.buffer.has_room(worker.version or 0)

    def _find_owner(self) -> Worker[Work] | None:
        """For a group whose answers may take any free slots."""
        if not (owner := self.workers.least_loaded("generator", 0, self._may_start)):
            return None
        version = owner.version or 0
        # Or the first generators to load a version would take all the groups that it admits.
        to_start = (len(self.waiting) + max(self.buffer.room(version), 0)) * self._group_size
        if owner.load > self.workers.mean_load("generator", to_start):
            return None
        return owner if self.hosting.free_slots(self._is_as_new_as(version)) >= self._group_size else None

    def _take_next(self, version: int) -> Slot:
        if not self.waiting:
            self._admit(version)
        slot = self.waiting.popleft()
        if group_name(slot.lease) in self.hosting.groups:  # it goes on from an earlier attempt
            return self.buffer.restart(slot, slot.attempt + 1, slot.version)
        return self.buffer.restart(slot, slot.attempt, version)

    def _admit(self, version: int) -> None:
        """Where lengths are known, admit the rest of a batch's tasks too, and start the longest first.

        The order changes only within those, so no task is put off for longer than that.
        """
        slots = [self.buffer.admit(version)]
        lengths = {slots[0]: self.lengths.of_task(slots[0])}
        while self.lengths.are_long and lengths[slots[0]] and self._may_admit_early(slots[-1], version):
            slots.append(slot := self.buffer.admit(version))
            lengths[slot] = self.lengths.of_task(slot)
        self.waiting += sorted(slots, key=lambda slot: -self.lengths.expected(lengths[slot], (), 0))
        self.admitted_early += list(self.waiting)[1:]

    def _may_admit_early(self, last: Slot, version: int) -> bool:
        is_in_its_batch = (
            self.buffer.upcoming == last.position + 1 and self.buffer.upcoming % self.buffer.rules.batch_size
        )
        return bool(is_in_its_batch) and not last.attempt and self.buffer.has_room(version)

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
        case Guest():
            return work
