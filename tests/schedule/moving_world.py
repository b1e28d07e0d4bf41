"""The real dispatcher among generators whose answers move, with no ledger and so at little cost."""

import random
from collections import Counter, defaultdict
from functools import cache
from types import SimpleNamespace

from areal_bus import events
from areal_bus.config.load import default_config
from areal_bus.controller.moving import Moving, MovingEvent, long_answer_tokens
from areal_bus.controller.saved_tokens import TokenStore
from areal_bus.records import Progress, group_name
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.hosting import Guest
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.workers import EPISODES_PER_SLOT, Worker, Workers
from tests.controller.moving_workers import Borrower, MovingGenerator, mean_length
from tests.controller.simulation import LEASE_TICKS, Simulation, Tasks

NO_DISK = SimpleNamespace(write=lambda *changes: None)


@cache
def config_of(group_size, swap):
    settings = f"rollout.group_size={group_size}", f"generator.swap={swap}", "generator.long_answer_tokens=2"
    return default_config(settings)


class World:
    """It stands for the coordinator, the trainer and the bus. One tick is one heartbeat."""

    transmit, cause_faults = Simulation.transmit, Simulation.cause_faults

    def __init__(self, seed, faults, stragglers="wait", *, leaving=0, max_attempts=99, swap="recompute"):
        self.random = chance = random.Random(seed)
        self.faults, self.leaving = faults, leaving
        self.size, batch_size, max_lag = chance.randint(2, 4), chance.randint(1, 4), chance.choice([0, 1, 2])
        self.rules = Rules(chance.randint(3, 6), batch_size, max_lag, stragglers, (max_lag + 1) * batch_size)
        self.wanted = {MovingGenerator: chance.randint(1, 4), Borrower: chance.randint(0, 2)}
        self.config, self.coordinator = config_of(self.size, swap), self
        self.now = self.version = 0
        self.workers, self.in_flight, self.deaths, self.pids = {}, [], [], iter(range(1, 1 << 30))
        self.buffer, self.known = Buffer(self.rules), Workers(lambda: self.now, LEASE_TICKS, stall_s=1e9)
        self.evaluations, self.eval_every = Evaluations({"held": range(2)}, 2), chance.choice([2, 99])
        lengths = Lengths(long_answer_tokens(self.config), lambda slot: mean_length(slot.position, self.size))
        self.dispatcher = Dispatcher(
            self.buffer, self.known, self.evaluations, self.size, max_attempts, lengths
        )
        self.hosting, self.store = self.dispatcher.hosting, TokenStore(None, NO_DISK, 1 << 30)
        self.moving = Moving(self.config, self.dispatcher, self.store, self.send)
        self.started, self.seen, self.admitted, self.fates = [], Counter(), set(), []
        self.answers, self.lags, self.scores = {}, [], []
        self.deaths_without_progress = defaultdict(int)  # as a supervisor would count them, at the worst

    @property
    def trainer_waits(self):
        return self.version == self.buffer.released

    def play(self):
        while self.version < self.rules.steps or self.evaluations.version is not None:
            self.come_and_go()
            self.tick()
        return self

    def tick(self):
        self.now += 1
        assert self.now < 3000, "deadlock"
        self.deliver()
        for worker in list(self.workers.values()):
            if worker.frozen_until <= self.now:
                worker.tick()
        for name in self.known.silent():
            self.remove(name, crashed=True)
        self.dispatcher.take_back(self.known.expire())
        self.moving.tick(hosts_have_returned=True)
        if not self.trainer_waits and self.random.random() < 0.4:
            self.version += 1
            self.evaluations.open([] if self.version % self.eval_every else [(self.version, "held")])
        self.advance()
        announced = self.version if self.evaluations.version is None else self.evaluations.version
        for name in self.workers:
            self.send(name, events.PolicyVersion(version=announced, checksum=None))
            self.send(name, events.TrainerWaits(waits=self.trainer_waits))
        self.audit()

    def come_and_go(self):
        """A generator that dies is not always replaced, so the others must have room for its groups."""
        alive = Counter(map(type, self.workers.values()))
        for kind, wanted in self.wanted.items():
            if alive[kind] < wanted and self.random.random() < 0.3:
                worker = kind(self, next(self.pids))
                self.workers[worker.name] = worker
        self.cause_faults()
        if self.workers and self.random.random() < self.leaving:
            self.random.choice(list(self.workers.values())).leave()

    def kill(self, worker):
        del self.workers[worker.name]
        self.deaths += [worker.name] * self.random.randint(0, 1)
        if self.random.random() < 0.3:
            self.wanted[MovingGenerator] = max(self.wanted[MovingGenerator] - 1, 1)

    def send(self, worker, event):
        self.transmit("controller", worker, event)

    def deliver(self):
        for name in self.deaths:
            if name in self.known.by_name:
                self.remove(name, crashed=True)
        due = [message for message in self.in_flight if message[0] <= self.now]
        self.deaths, self.in_flight = [], [message for message in self.in_flight if message[0] > self.now]
        for _, sender, receiver, event in due:
            if receiver == "controller":
                self.handle(sender, event)
            elif receiver in self.workers:
                self.workers[receiver].inbox.append(event)

    # As the coordinator.

    def join(self, name, join):
        self.known.join(Worker(name, "generator", borrows=join.borrows))

    def handle(self, sender, event):
        if not (worker := self.known.by_name.get(sender)):
            self.send(sender, events.Rejoin(worker=sender))
        elif isinstance(event, MovingEvent):
            self.moving.handle(sender, event)
        elif isinstance(event, events.Goodbye):
            self.remove(sender, crashed=False)
        elif isinstance(event, events.GroupDone):
            work = self.dispatcher.settle(sender, event.key, (Slot, EvalTask))
            self.record(work, event.group.answers, event.discarded)
            self.send(sender, events.Ack(key=event.key))
        else:
            self.hosting.hear(worker, event)
            if unwanted := self.known.hear(sender, event):
                self.send(sender, events.Revoke(leases=unwanted))
            self.advance()

    def record(self, work, answers, discarded):
        if isinstance(work, EvalTask):
            self.scores += [answer.reward for answer in answers]
            self.evaluations.record(work, [answer.reward for answer in answers])
        elif work and discarded:
            self.buffer.discard(work)
            self.fates.append((work.position, discarded))
        elif work:
            self.answers[work.position] = [answer.versions.tolist() for answer in answers]
            oldest = min(map(min, self.answers[work.position]))
            assert oldest >= work.version, "the buffer took this group to be newer than it is"
            self.buffer.finish(work, oldest)

    def remove(self, name, crashed):
        worker = self.known.by_name[name]
        lost = self.known.leave(name)
        self.seen["lost guest"] += sum(isinstance(work, Guest) for work in lost)
        for work in self.dispatcher.blame(lost, worker) if crashed else ():
            lost.remove(work)
            self.record(work, [], "killed_workers")
        given_up = sum(fate == "killed_workers" for _, fate in self.fates)
        self.deaths_without_progress[self.version, given_up, self.dispatcher.deaths.excused] += bool(lost)
        self.dispatcher.take_back(lost)

    def advance(self):
        if self.trainer_waits and (release := self.dispatcher.release()):
            for slot in release.batch:
                self.lags.append(release.step - 1 - min(map(min, self.answers[slot.position])))
            self.fates += [(slot.position, "trained") for slot in release.batch]
            self.fates += [(slot.position, "overdue") for slot in release.overdue]
        self.moving.advance(self.trainer_waits)
        loads = {name: worker.load for name, worker in self.known.by_name.items()}
        for name, work in self.dispatcher.assignments():
            self.assign(name, work)
        for name, worker in self.known.by_name.items():
            assert worker.load <= max(worker.capacity, loads[name]), "new work went where there was no room"
        self.admitted.update(slot.position for slot in self.dispatcher.admitted_early)
        self.seen["admitted early"] += len(self.dispatcher.admitted_early)
        self.dispatcher.admitted_early.clear()

    def assign(self, name, work):
        group, is_slot = self.hosting.groups[group_name(work.lease)], isinstance(work, Slot)
        self.admitted.update([work.position] if is_slot else [])
        self.seen["last attempt"] += group.runs_alone
        generate = events.Generate(
            lease=work.lease,
            task=Tasks(0)[work.position if is_slot else work.row],
            answers=group.size,
            evaluation=not is_slot,
            progress=Progress(step=work.version, steps=self.rules.steps, epoch=0),
            away=sorted(group.away),
            continues=group.has_saved_tokens,
        )
        self.send(name, generate)

    def audit(self):
        """What holds at every moment."""
        hosted, episodes = Counter(), Counter()
        for group in self.hosting.groups.values():
            owner = self.hosting.owner(group)
            assert owner or group.work in self.dispatcher.waiting or isinstance(group.work, EvalTask)
            assert not group.away & group.ended.keys()
            if owner and group.runs_alone:
                assert list(owner.leases) == [group.work.lease] and not group.away
                hosted[owner.name] = owner.capacity
                continue
            for answer in set(range(group.size)) - group.ended.keys():
                episodes[owner and owner.name] += 1
                if host := self.hosting.host(group, answer):
                    hosted[host.name] += 1
                else:
                    assert answer not in group.away
        for name, worker in self.known.by_name.items():
            assert worker.load == sum(lease.weight for lease in worker.leases.values()) == hosted[name]
            assert worker.episodes == episodes[name] <= EPISODES_PER_SLOT * worker.capacity
            self.seen["more episodes than slots"] += worker.episodes > worker.capacity
            if worker.borrows:
                assert all(isinstance(lease.work, Guest) for lease in worker.leases.values())
                assert self.trainer_waits or not worker.leases
