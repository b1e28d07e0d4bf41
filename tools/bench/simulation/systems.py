"""Our system, whose every decision the real buffer, workers and dispatcher make, and a synchronous one."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from areal_bus.config.schema import Stragglers
from areal_bus.events import Heartbeat
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.dispatch import Dispatcher, Work
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.workers import Worker, Workers
from tools.bench.simulation.hardware import Engine, Job


@dataclass
class Outcome:
    tokens_per_s: float = 0.0
    largest_lag: int = 0
    dropped: int = 0
    trained_lengths: list[int] = field(default_factory=list)


class Asynchronous:
    def __init__(self, job: Job, generators: int, trainers: int, bound: int, stragglers: Stragglers) -> None:
        self._job, self._trainers, self._now, self._training = job, trainers, 0.0, False
        rules = Rules(1 << 30, job.batch_size, bound, stragglers, (bound + 1) * job.batch_size)
        workers: Workers[Work] = Workers(lambda: self._now, math.inf, math.inf)
        self._schedule = Dispatcher(Buffer(rules), workers, Evaluations({}, 1), job.group_size)
        self._engines = {str(number): Engine(job) for number in range(generators)}
        self._due: dict[str, float] = {}
        self._unfinished: dict[str, tuple[str, int]] = {}  # by lease: its generator, and its answers left
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._steps: list[tuple[float, int]] = []
        self._outcome = Outcome()
        for name in self._engines:
            workers.join(Worker(name, "generator"))
            self._loaded(name, 0)

    def run(self, warm_up: int, steps: int) -> Outcome:
        while len(self._steps) < warm_up + steps:
            self._now, _, action = heapq.heappop(self._events)
            action()
        (began, _), *timed = self._steps[warm_up - 1 :]
        self._outcome.tokens_per_s = sum(tokens for _, tokens in timed) / (self._now - began)
        return self._outcome

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def _watch(self, name: str) -> None:
        due = self._due[name] = self._engines[name].next_end()
        if due < math.inf:
            self._at(due, partial(self._answer_ends, name, due))

    def _answer_ends(self, name: str, due: float) -> None:
        if self._due[name] != due:
            return
        lease = self._engines[name].pop(self._now)
        self._watch(name)
        if left := self._unfinished.pop(lease)[1] - 1:
            self._unfinished[lease] = name, left
        else:
            slot = self._schedule.settle(name, lease, Slot)
            assert isinstance(slot, Slot)
            self._schedule.buffer.finish(slot, slot.version)
            self._advance()

    def _loaded(self, name: str, version: int) -> None:
        self._schedule.workers.hear(
            name, Heartbeat(ready=True, version=version, capacity=self._job.max_concurrent)
        )
        self._at(self._now, self._advance)  # after the others that load at this instant

    def _trained(self, version: int, tokens: int) -> None:
        self._training = False
        self._steps.append((self._now, tokens))
        for name, engine in self._engines.items():
            self._at(engine.swap(self._now), partial(self._loaded, name, version))
            self._watch(name)
        self._advance()

    def _advance(self) -> None:
        if not self._training and (release := self._schedule.release()):
            outcome, self._training = self._outcome, True
            lengths = [length for slot in release.batch for length in self._job.lengths(slot.position)]
            self._at(
                self._now + self._job.train_s(lengths, self._trainers),
                partial(self._trained, release.step, sum(lengths)),
            )
            outcome.trained_lengths += lengths
            outcome.largest_lag = max(outcome.largest_lag, release.step - 1 - release.batch[0].version)
            outcome.dropped += len(release.overdue)
            for slot in release.overdue:
                if running := self._unfinished.pop(slot.lease, None):
                    self._engines[running[0]].remove(self._now, slot.lease)
                    self._watch(running[0])
        for name, work in self._schedule.assignments():
            assert isinstance(work, Slot)
            self._unfinished[work.lease] = name, self._job.group_size
            self._engines[name].add(self._now, self._job.lengths(work.position), work.lease)
            self._watch(name)


def synchronous_rate(job: Job, gpus: int, steps: int) -> float:
    """All GPUs generate a batch, its answers dealt out evenly, and then all train on it."""
    seconds, tokens = 0.0, 0
    for step in range(steps):
        positions = range(step * job.batch_size, (step + 1) * job.batch_size)
        lengths = [length for position in positions for length in job.lengths(position)]
        seconds += max(_generate_s(job, lengths[gpu::gpus]) for gpu in range(gpus)) + job.train_s(
            lengths, gpus
        )
        tokens += sum(lengths)
    return tokens / seconds


def _generate_s(job: Job, lengths: list[int]) -> float:
    engine, now, waiting = Engine(job), 0.0, lengths[job.max_concurrent :]
    engine.add(now, lengths[: job.max_concurrent], "")
    for _ in lengths:
        engine.pop(now := engine.next_end())
        engine.add(now, [waiting.pop()] if waiting else [], "")
    return now
