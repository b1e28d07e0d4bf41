"""The real buffer, leases and dispatcher, driven through random orders of events."""

import random
from collections import Counter

import pytest

from areal_bus.events import Heartbeat
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.data_order import DataOrder
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import EvalTask, Evaluations, score
from areal_bus.schedule.workers import Worker, Workers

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
        self.chance = chance = random.Random(seed)
        batch_size, max_lag = chance.randint(1, 4), chance.choice([0, 1, 1, 2, 4, None])
        size = chance.randint(batch_size, 6 * batch_size)
        self.rules = Rules(chance.randint(1, 12), batch_size, max_lag, stragglers, size)
        self.now = self.version = 0
        self.buffer = Buffer(self.rules)
        self.workers = Workers(lambda: self.now, LEASE_S, stall_s=1e9)
        self.evaluations = Evaluations({"held": 3}, samples=1)
        self.eval_every, self.evaluated = chance.choice([2, 5, 99]), []
        self.evaluations.open([(0, "held")])
        self.dispatcher = Dispatcher(self.buffer, self.workers, self.evaluations, group_size=1)
        self.drop_rate = chance.choice([0, 0.1, 0.5])
        self.generators = []
        self.oldest = {}
        self.admitted, self.fates, self.lags, self.seen = set(), [], [], Counter()

    def play(self):
        while self.version < self.rules.steps or self.evaluations.version is not None:
            self.now += 1
            assert self.now < 20_000, "deadlock"
            self.come_and_go()
            for generator in self.chance.sample(self.generators, len(self.generators)):
                if generator.frozen_until <= self.now:
                    self.work(generator)
                    self.dispatch()
            self.expire()
            self.train()
        return self

    def come_and_go(self):
        chance = self.chance
        if not self.generators or (len(self.generators) < 4 and chance.random() < 0.05):
            self.generators.append(FakeGenerator(f"born at {self.now}", chance.randint(1, 8)))
        if chance.random() < 0.01:
            self.generators.remove(chance.choice(self.generators))
        elif chance.random() < 0.02:
            chance.choice(self.generators).frozen_until = self.now + chance.randint(1, 3 * LEASE_S)

    def work(self, generator):
        chance = self.chance
        self.workers.join(Worker(generator.name, "generator"))
        if chance.random() < 0.3:
            announced = self.version if self.evaluations.version is None else self.evaluations.version
            generator.version = chance.randint(generator.version or 0, announced)
        for lease, progress in list(generator.groups.items()):
            progress[0] -= 1
            progress[1] = generator.version if progress[1] is None else progress[1]
            if progress[0] <= 0 and chance.random() < 0.8:
                del generator.groups[lease]
                self.deliver(generator, lease, progress[1])
        beat = Heartbeat(
            ready=generator.version is not None,
            version=generator.version,
            capacity=generator.capacity,
            leases=list(generator.groups),
        )
        if chance.random() < 0.9:
            self.workers.hear(generator.name, beat)

    def deliver(self, generator, lease, oldest):
        slot = self.workers.settle(generator.name, lease)
        if slot is None:
            self.seen["late result"] += 1
        elif isinstance(slot, EvalTask):
            assert oldest == generator.version == slot.version
            if self.evaluations.record(slot, [1.0]):
                self.evaluated.append(slot.version)
        elif self.chance.random() < self.drop_rate:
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
                if generator.name == name and self.chance.random() < 0.95:
                    assert self.workers.by_name[name].load <= generator.capacity
                    generator.groups[slot.lease] = [min(self.chance.paretovariate(0.9), 60), None]

    def expire(self):
        lost = [
            work for name in self.workers.silent() for work in self.workers.leave(name)
        ] + self.workers.expire()
        self.seen["expired"] += len(self.dispatcher.take_back(lost))

    def train(self):
        if self.version < self.buffer.released:
            if self.chance.random() < 0.5:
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


def fill(buffer, version):
    slots = []
    while buffer.has_room(version):
        slots.append(buffer.admit(version))
    return slots


@pytest.mark.parametrize(
    ("max_lag", "steps", "size", "admitted"), [(0, 9, 99, 2), (2, 9, 99, 6), (2, 2, 99, 4), (None, 9, 7, 7)]
)
def test_admission_follows_equation_3(max_lag, steps, size, admitted):
    assert len(fill(Buffer(Rules(steps, 2, max_lag, "wait", size)), 0)) == admitted


def test_the_oldest_groups_train_first():
    buffer = Buffer(Rules(9, 2, 4, "wait", 99), released=2)
    for version in (2, 0, 2, 1):
        buffer.finish(buffer.admit(0), version)
    assert [slot.version for slot in buffer.release().batch] == [0, 1]


def test_a_resume_with_a_tighter_bound_requeues_the_groups_that_no_longer_fit():
    buffer = Buffer(Rules(9, 1, 1, "wait", 99), released=3, next_position=14)
    ready = [Slot(10, 0, 3), Slot(11, 0, 1), Slot(12, 0, 2)]
    assert buffer.restore(ready, lost=[Slot(13, 2, 3)]) == [Slot(11, 0, 1)]
    assert [buffer.release().batch[0].position for _ in range(2)] == [12, 10]
    assert [buffer.admit(5).lease for _ in range(3)] == ["g11.1", "g13.3", "g14.0"]


def test_progress_renews_a_lease_and_heartbeats_alone_do_not():
    now = 0
    workers = Workers(lambda: now, lease_s=3, stall_s=10)
    workers.join(Worker("slow", "generator"))
    workers.grant(workers.by_name["slow"], "g0.0", "a long answer", 1)
    expired = {}
    for now in range(200):
        workers.hear("slow", Heartbeat(leases=["g0.0"], progress=min(now, 100)))
        expired |= dict.fromkeys(workers.expire(), now)
    assert expired == {"a long answer": 114}


def test_a_restored_lease_lasts_only_if_its_generator_comes_back_with_it():
    now = 0
    workers = Workers(lambda: now, lease_s=30, stall_s=99)
    for name, lease in (("back", "held"), ("back", "never sent"), ("gone", "orphan")):
        workers.expect(name, lease, lease, 1, within_s=10)
    workers.join(Worker("back", "generator"))
    workers.hear("back", Heartbeat(leases=["held"]))
    assert workers.expire() == ["never sent"]
    now = 11
    assert (workers.silent(), workers.leave("gone")) == (["gone"], ["orphan"])


def test_a_worker_that_dies_before_it_confirms_a_lease_is_still_found_holding_it():
    now = 0
    workers = Workers(lambda: now, lease_s=10, stall_s=99)
    workers.join(Worker("doomed", "generator"))
    workers.grant(workers.by_name["doomed"], "g0.0", "poison", 1)
    now = 2
    workers.hear("doomed", Heartbeat())  # it crossed the lease on the way
    now = 11
    assert (workers.silent(), workers.expire()) == ([], [])
    now = 13
    assert (workers.silent(), workers.leave("doomed")) == (["doomed"], ["poison"])


def test_a_heartbeat_that_crosses_a_result_revokes_only_what_was_taken_away():
    workers = Workers(lambda: 0, lease_s=10, stall_s=99)
    dispatcher = Dispatcher(Buffer(Rules(9, 2, 0, "wait", 99)), workers, Evaluations({}, 1), group_size=1)
    workers.join(Worker("one", "generator"))
    workers.hear("one", Heartbeat(ready=True, version=0, capacity=2))
    delivered, taken = (slot.lease for _, slot in dispatcher.assignments())
    assert dispatcher.settle("one", delivered, Slot) and workers.settle("one", taken)
    for _ in range(2):
        assert workers.hear("one", Heartbeat(leases=[delivered, taken])) == [taken]
    workers.hear("one", Heartbeat())
    assert not workers.by_name["one"].delivered


def test_each_epoch_takes_every_row_once_in_its_own_seeded_order():
    order = DataOrder(20, seed=1, shuffle=True)
    first, second = ([order.locate(20 * epoch + index) for index in range(20)] for epoch in range(2))
    assert sorted(first + second) == [(epoch, row) for epoch in range(2) for row in range(20)]
    assert [row for _, row in first] != [row for _, row in second]
    assert [DataOrder(20, 1, True).locate(index) for index in range(20)] == first
    assert [DataOrder(20, 2, True).locate(index) for index in range(20)] != first


def test_evaluation_figures_leave_out_what_could_not_be_graded():
    figures = score([[1.0, 0.0], [0.0, 0.0], [1.0, None], [None, None], []])
    assert figures == pytest.approx(
        {
            "accuracy": 0.5,
            "stderr": 0.5 / 3**0.5,
            "pass_at_k": 2 / 3,
            "pass_at_k_stderr": 1 / 3,
            "tasks": 3,
            "skipped_tasks": 2,
            "grading_errors": 3,
        }
    )
