"""The real buffer, leases and dispatcher, driven through random orders of events."""

import random
from collections import Counter

import pytest

from areal_bus.events import Heartbeat
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.workers import Worker, Workers

pytestmark = pytest.mark.slow
LEASE_S = 6


class FakeGenerator:
    def __init__(self, name, capacity):
        self.name, self.capacity = name, capacity
        self.version = None
        self.groups = {}  # lease -> [ticks left, oldest token's version]
        self.frozen_until = 0


class World:
    """Generators that join, load late, freeze and die, on a bus that loses messages."""

    def __init__(self, seed, stragglers):
        self.rng = rng = random.Random(seed)
        batch_size, max_lag = rng.randint(1, 4), rng.choice([0, 1, 1, 2, 4, None])
        size = rng.randint(batch_size, 6 * batch_size)
        self.rules = Rules(rng.randint(1, 12), batch_size, max_lag, stragglers, size)
        self.now = self.version = 0
        self.buffer = Buffer(self.rules)
        self.workers = Workers(lambda: self.now, LEASE_S, stall_s=1e9)
        self.evaluations = Evaluations({"held": range(3)}, samples=1)
        self.eval_every, self.evaluated = rng.choice([2, 5, 99]), []
        self.evaluations.open([(0, "held")])
        self.dispatcher = Dispatcher(self.buffer, self.workers, self.evaluations, group_size=1)
        self.drop_rate = rng.choice([0, 0.1, 0.5])
        self.generators = []
        self.oldest = {}
        self.admitted, self.fates, self.lags, self.seen = set(), [], [], Counter()

    def play(self):
        while self.version < self.rules.steps or self.evaluations.version is not None:
            self.now += 1
            assert self.now < 20_000, "deadlock"
            self.come_and_go()
            for generator in self.rng.sample(self.generators, len(self.generators)):
                if generator.frozen_until <= self.now:
                    self.work(generator)
                    self.dispatch()
            self.expire()
            self.train()
        return self

    def come_and_go(self):
        rng = self.rng
        if not self.generators or (len(self.generators) < 4 and rng.random() < 0.05):
            self.generators.append(FakeGenerator(f"born at {self.now}", rng.randint(1, 8)))
        if rng.random() < 0.01:
            self.generators.remove(rng.choice(self.generators))
        elif rng.random() < 0.02:
            rng.choice(self.generators).frozen_until = self.now + rng.randint(1, 3 * LEASE_S)

    def work(self, generator):
        rng = self.rng
        self.workers.join(Worker(generator.name, "generator"))
        if rng.random() < 0.3:
            announced = self.version if self.evaluations.version is None else self.evaluations.version
            generator.version = rng.randint(generator.version or 0, announced)
        for lease, progress in list(generator.groups.items()):
            progress[0] -= 1
            progress[1] = generator.version if progress[1] is None else progress[1]
            if progress[0] <= 0 and rng.random() < 0.8:
                del generator.groups[lease]
                self.deliver(generator, lease, progress[1])
        heartbeat = Heartbeat(
            ready=generator.version is not None,
            version=generator.version,
            capacity=generator.capacity,
            leases=list(generator.groups),
        )
        if rng.random() < 0.9:
            self.workers.hear(generator.name, heartbeat)

    def deliver(self, generator, lease, oldest):
        slot = self.workers.settle(generator.name, lease)
        if slot is None:
            self.seen["late result"] += 1
        elif isinstance(slot, EvalTask):
            assert oldest == generator.version == slot.version
            if self.evaluations.record(slot, [1.0]):
                self.evaluated.append(slot.version)
        elif self.rng.random() < self.drop_rate:
            self.buffer.discard(slot)
            self.fates.append((slot.position, "discarded"))
        else:
            self.oldest[lease] = oldest
            self.buffer.finish(slot, oldest)
        assert self.workers.settle(generator.name, lease) is None

    def dispatch(self):
        rules, buffer = self.rules, self.buffer
        for name, slot in self.dispatcher.assignments():
            if isinstance(slot, Slot):
                outstanding = len(buffer.running) + len(buffer.ready)
                assert outstanding <= min(rules.size, (rules.steps - buffer.released) * rules.batch_size)
                if rules.max_lag is not None:
                    assert (
                        outstanding <= (slot.version + rules.max_lag + 1 - buffer.released) * rules.batch_size
                    )
                self.admitted.add(slot.position)
            for generator in self.generators:
                if generator.name == name and self.rng.random() < 0.95:
                    assert self.workers.by_name[name].load <= generator.capacity
                    generator.groups[slot.lease] = [min(self.rng.paretovariate(0.9), 60), None]

    def expire(self):
        lost = [
            work for name in self.workers.silent() for work in self.workers.leave(name)
        ] + self.workers.expire()
        self.seen["expired"] += len(self.dispatcher.take_back(lost))

    def train(self):
        if self.version < self.buffer.released:
            if self.rng.random() < 0.5:
                self.version += 1
                self.evaluations.open([] if self.version % self.eval_every else [(self.version, "held")])
        elif release := self.dispatcher.release():
            assert len(release.batch) == self.rules.batch_size
            self.lags += [release.step - 1 - self.oldest[slot.lease] for slot in release.batch]
            self.fates += [(slot.position, "trained") for slot in release.batch]
            self.fates += [(slot.position, "overdue") for slot in release.overdue]
        elif len(self.buffer.ready) >= self.rules.batch_size:
            self.seen["held for a straggler"] += 1

    @property
    def excess_lag(self):
        return 0 if self.rules.max_lag is None else max(self.lags) - self.rules.max_lag


def worlds(stragglers, count):
    played = [World(seed, stragglers).play() for seed in range(count)]
    for world in played:
        positions = [position for position, _ in world.fates]
        assert sorted(positions) == sorted(world.admitted), "a task was lost, or settled twice"
        assert min(world.lags) >= 0
        assert world.evaluated == list(range(0, world.rules.steps + 1, world.eval_every))
    return played


def test_under_wait_lag_is_bounded_and_nothing_is_lost_repeated_or_stuck():
    played = worlds("wait", 1000)
    assert max(world.excess_lag for world in played) == 0
    assert not any(fate == "overdue" for world in played for _, fate in world.fates)
    seen = sum((world.seen for world in played), Counter())
    assert min(seen[name] for name in ("expired", "late result", "held for a straggler")) > 100


def test_under_drop_lag_is_bounded_by_dropping_overdue_groups():
    played = worlds("drop", 400)
    assert max(world.excess_lag for world in played) == 0
    assert any(fate == "overdue" for world in played for _, fate in world.fates)
    assert not any(world.seen["held for a straggler"] for world in played)


def test_under_keep_a_straggler_trains_late():
    played = worlds("keep", 400)
    assert max(world.excess_lag for world in played) > 0
    assert not any(fate == "overdue" for world in played for _, fate in world.fates)
