"""Our system, whose every decision the real code of `schedule/` makes."""

import heapq
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from areal_bus.config.schema import GeneratorConfig, Stragglers
from areal_bus.events import Heartbeat, HostLost, Move, Revoke
from areal_bus.records import group_name
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.dispatch import Dispatcher, Work
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.hosting import capacity_on_a_borrowed_gpu
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.rebalancing import Measured, Rebalancer
from areal_bus.schedule.workers import Worker, Workers
from tools.bench.simulation.generator import Answer, Generator
from tools.bench.simulation.hardware import Job
from tools.bench.simulation.synchronous import synchronous_rate as synchronous_rate

HEARTBEAT_S = 1.0
EARLY_HEARTBEAT_S = 0.1
GPUS_PER_NODE = 8
RUN_STEPS = 250  # of the paper's run


@dataclass(frozen=True)
class Ideas:
    frees_slots: bool = True
    spreads: bool = True
    moves: bool = True
    knows_lengths: bool = False  # from an earlier epoch, so that the longest tasks start first
    lends: bool = False
    changes_the_split: bool = False


@dataclass
class Outcome:
    tokens_per_s: float = 0.0  # after the warm-up, and after the last change of the split
    over_a_run: float = 0.0  # of RUN_STEPS, with the steps before that change and the time that it took
    largest_lag: int = 0
    dropped: int = 0
    trained_lengths: list[int] = field(default_factory=list)
    timed_lengths: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)  # each split in turn
    moves: int = 0


class Asynchronous:
    def __init__(
        self,
        job: Job,
        generators: int,
        trainers: int,
        bound: int,
        stragglers: Stragglers,
        ideas: Ideas | None = None,
    ) -> None:
        self._job, self._ideas = job, ideas or Ideas()
        self._gpus, self._trainers, self._version = generators + trainers, trainers, 0
        self._now, self._training = 0.0, False
        rules = Rules(1 << 30, job.batch_size, bound, stragglers, (bound + 1) * job.batch_size)
        self._workers: Workers[Work] = Workers(lambda: self._now, math.inf, math.inf)
        lengths = Lengths(GeneratorConfig().long_answer_tokens, self._earlier_length)
        self._schedule = Dispatcher(
            Buffer(rules), self._workers, Evaluations({}, 1), job.group_size, lengths=lengths
        )
        self._hosting = self._schedule.hosting
        self._hosting.may_spread = self._ideas.spreads
        self._generators: dict[str, Generator] = {}
        self._answers: dict[str, Answer] = {}
        self._left: dict[str, int] = {}  # each group's unfinished answers
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._names = itertools.count(), itertools.count()
        self._steps: list[tuple[float, list[int]]] = []
        self._changed_at_step = 0
        self._measured = Measured(0, 0, 0, 0, 0, 0)
        splits = {ranks: self._gpus - ranks for ranks in range(1, self._gpus)}
        on_one_node = self._ideas.lends and self._gpus <= GPUS_PER_NODE
        self._rebalancer = Rebalancer(splits, trainers, bound + 1, job.restart_trainer_s, on_one_node)
        self._outcome = Outcome(ranks=[trainers])
        for _ in range(generators):
            self._start_generator()
        self._start_borrowers()
        self._at(HEARTBEAT_S, self._tick)

    def run(self, warm_up: int, steps: int) -> Outcome:
        while len(self._steps) < self._changed_at_step + warm_up + steps:
            self._now, _, action = heapq.heappop(self._events)
            action()
        outcome, (began, _), *timed = self._outcome, *self._steps[-steps - 1 :]
        outcome.timed_lengths = [length for _, lengths in timed for length in lengths]
        outcome.tokens_per_s = sum(outcome.timed_lengths) / (self._now - began)
        (began, _), *later = self._steps[warm_up - 1 :]
        rest = max(RUN_STEPS - len(later), 0) * sum(outcome.timed_lengths) / steps
        tokens = sum(sum(lengths) for _, lengths in later) + rest
        outcome.over_a_run = tokens / (self._now - began + rest / outcome.tokens_per_s)
        return outcome

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def _earlier_length(self, slot: Slot) -> float | None:
        return statistics.fmean(self._job.lengths(slot.position, 1)) if self._ideas.knows_lengths else None

    # Generators.

    def _start_generator(self, borrows: bool = False) -> None:
        name = f"generator-{next(self._names)}"
        job = replace(self._job, cache_tokens=self._job.borrowed_cache_tokens) if borrows else self._job
        self._generators[name] = Generator(name, job)
        self._workers.join(Worker(name, "generator", borrows=borrows))
        self._loaded(name, self._version)

    def _start_borrowers(self) -> None:
        for _ in range(self._trainers if self._ideas.lends else 0):
            self._start_generator(borrows=True)

    def _end_generator(self, name: str) -> None:
        """By SIGTERM, which loses no token."""
        generator = self._generators.pop(name)
        for answer in list(generator):
            self._stop(self._answers[answer])
        self._schedule.take_back(self._workers.leave(name))

    def _loaded(self, name: str, version: int) -> None:
        if (generator := self._generators.get(name)) is not None:
            capacity = self._job.max_concurrent
            if self._workers.by_name[name].borrows:
                capacity = capacity_on_a_borrowed_gpu(capacity)
            self._workers.hear(name, Heartbeat(ready=True, version=version, capacity=capacity))
            self._workers.by_name[name].lengths = generator
            self._workers.by_name[name].pace.hear(*generator.heartbeat(self._now))
            self._at(self._now, self._advance)  # after the others that load at this instant

    def _watch(self, generator: Generator) -> None:
        generator.due = generator.engine.next_end()
        if generator.due < math.inf:
            self._at(generator.due, partial(self._answer_ends, generator, generator.due))

    # Answers.

    def _send_to_its_host(self, answer: Answer) -> None:
        """From its owner, by way of the controller."""
        self._stop(answer)
        self._at(self._now + 3 * self._job.hop_s, partial(self._arrive, answer))

    def _arrive(self, answer: Answer) -> None:
        found = self._hosting.find(answer.name)
        if (
            found
            and answer.host is None
            and answer.name in self._answers
            and (host := self._hosting.host(*found))
        ):
            is_elsewhere = host is not self._hosting.owner(found[0]) or answer.sampled
            answer.prompt_tokens = self._job.prompt_tokens if is_elsewhere else 0
            self._generators[host.name].add(self._now, answer)
            self._watch(self._generators[host.name])

    def _stop(self, answer: Answer) -> None:
        if (host := answer.host) is not None:
            host.remove(self._now, answer)
            self._watch(host)

    def _answer_ends(self, generator: Generator, due: float) -> None:
        if generator.due == due:
            answer = self._answers.pop(generator.pop(self._now).name)
            self._watch(generator)
            self._at(self._now + EARLY_HEARTBEAT_S + 3 * self._job.hop_s, partial(self._hear_the_end, answer))

    def _hear_the_end(self, answer: Answer) -> None:
        if not (found := self._hosting.find(answer.name)):
            return
        group, number = found
        if not (owner := self._hosting.owner(group)):
            self._at(self._now + HEARTBEAT_S, partial(self._hear_the_end, answer))
            return
        self._left[group.name] -= 1
        if self._ideas.frees_slots:
            self._hosting.end_answer(owner, f"{group.work.lease}/{number}", answer.length)
        else:
            self._schedule.lengths.note(answer.length)
        if not self._left[group.name]:
            del self._left[group.name]
            slot = self._schedule.settle(owner.name, group.work.lease, Slot)
            assert isinstance(slot, Slot)
            self._schedule.buffer.finish(slot, slot.version)
        self._advance()

    def _start_group(self, owner: Worker[Work], slot: Slot) -> None:
        group = self._hosting.groups[group_name(slot.lease)]
        is_new, group.has_saved_tokens = group.name not in self._left, True
        self._left.setdefault(group.name, group.size)
        for number, length in enumerate(self._job.lengths(slot.position)):
            name = group.guest(number).lease
            if is_new:
                self._answers[name] = Answer(name, length)
            if name not in self._answers:
                self._hosting.end_answer(owner, f"{slot.lease}/{number}", length)
            elif self._answers[name].host is None:
                self._send_to_its_host(self._answers[name])

    # The controller.

    def _tick(self) -> None:
        self._at(self._now + HEARTBEAT_S, self._tick)
        if self._ideas.changes_the_split:
            self._measure()
        if self._ideas.moves:
            for name, generator in self._generators.items():
                self._workers.by_name[name].pace.hear(*generator.heartbeat(self._now))
            self._schedule.balance()
            self._outcome.moves += len(self._hosting.notices)
            self._advance()

    def _measure(self) -> None:
        buffer, size = self._schedule.buffer, self._job.group_size
        workers = [worker for worker in self._workers.of("generator") if not worker.borrows]
        busy = sum(bool(worker.load) for worker in workers)
        full = sum(min(worker.load / worker.capacity, 1) for worker in workers)
        has_room = {version: buffer.has_room(version or 0) for version in {w.version for w in workers}}
        held = sum(w.load + size <= w.capacity and not has_room[w.version] for w in workers)
        shares = (HEARTBEAT_S * count / len(workers) for count in (busy, full, held))
        sample = Measured(HEARTBEAT_S, 0, HEARTBEAT_S * self._training, *shares)
        self._measured = Measured.total([self._measured, sample])

    def _advance(self) -> None:
        if not self._training:
            self._train()
        self._hosting.lend(not self._training)
        notices, self._hosting.notices = self._hosting.notices, []
        for _, event in notices:
            assert isinstance(event, Revoke | Move | HostLost)
            name = (
                event.leases[0] if isinstance(event, Revoke) else f"{group_name(event.lease)}/{event.answer}"
            )
            if answer := self._answers.get(name):
                self._send_to_its_host(answer)
        for name, work in self._schedule.assignments():
            assert isinstance(work, Slot)
            self._start_group(self._workers.by_name[name], work)
        self._schedule.admitted_early.clear()

    # The trainer.

    def _train(self) -> None:
        if not (release := self._schedule.release()):
            return
        outcome, self._training = self._outcome, True
        lengths = [length for slot in release.batch for length in self._job.lengths(slot.position)]
        self._at(self._now + self._job.train_s(lengths, self._trainers), partial(self._trained, lengths))
        outcome.trained_lengths += lengths
        outcome.largest_lag = max(outcome.largest_lag, release.step - 1 - release.batch[0].version)
        outcome.dropped += len(release.overdue)
        for slot, number in itertools.product(release.overdue, range(self._job.group_size)):
            if answer := self._answers.pop(f"{group_name(slot.lease)}/{number}", None):
                self._stop(answer)

    def _trained(self, lengths: list[int]) -> None:
        self._training, self._version = False, self._version + 1
        self._steps.append((self._now, lengths))
        for name, generator in self._generators.items():
            self._at(generator.engine.swap(self._now), partial(self._loaded, name, self._version))
            self._watch(generator)
        step, self._measured = self._measured._replace(tokens=sum(lengths)), Measured(0, 0, 0, 0, 0, 0)
        steps_left = RUN_STEPS - len(self._steps)
        if self._ideas.changes_the_split and (change := self._rebalancer.observe(step, steps_left)):
            self._change_the_split(change.ranks)
        self._advance()

    def _change_the_split(self, ranks: int) -> None:
        more_generators, self._trainers, self._training = self._trainers - ranks, ranks, True
        self._changed_at_step = len(self._steps)
        self._outcome.ranks.append(ranks)
        own = [name for name in self._generators if not self._workers.by_name[name].borrows]
        for name in (self._generators.keys() - own) | set(own[: max(-more_generators, 0)]):
            self._end_generator(name)
        for _ in range(more_generators):
            self._at(self._now + self._job.start_generator_s, self._start_generator)
        self._at(self._now + self._job.restart_trainer_s, self._restarted)

    def _restarted(self) -> None:
        self._training, self._measured = False, Measured(0, 0, 0, 0, 0, 0)
        self._rebalancer.start_over(self._trainers, self._job.restart_trainer_s)
        self._at(self._now + self._job.start_generator_s, self._start_borrowers)
        self._advance()
