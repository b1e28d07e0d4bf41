"""A whole run in one process: the real coordinator and ledger, a fake clock, and a bus that misbehaves."""

import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from areal_bus import events
from areal_bus.config.load import default_config
from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.status import run_status
from areal_bus.records import Task
from areal_bus.store.folder import RunFolder
from tests.controller.workers import Generator, RewardWorker, TrainerRank

LEASE_TICKS = 8
SETTINGS = [
    *("train.steps=4", "train.batch_size=2", "train.checkpoint_every=2", "rollout.group_size=1"),
    *("data.shuffle=false", "data.eval=builtin:word_problems/test", "eval.every=2", "keep.rollouts=all"),
    *(f"bus.lease_s={LEASE_TICKS}", "recovery.max_attempts=99"),
]


@dataclass(frozen=True)
class Faults:
    """Each float is a probability: for a message, for a group, or for a tick."""

    loss: float = 0
    repeat: float = 0
    longest_delay: int = 0
    no_signal: float = 0
    worker_death: float = 0
    worker_freeze: float = 0
    controller_crash: float = 0
    rows_that_kill: tuple = ()
    steps_that_kill: tuple = ()


class Tasks:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return Task(row=row, prompt_json='"?"', columns_json="{}")


class SteppedJournal:
    """As controller/journal.py, but in two steps, so that a crash can fall before, between or after them."""

    def __init__(self, ledger):
        self.ledger, self.queued, self.committed = ledger, [], []

    def write(self, *changes, then=None):
        self.queued.append((changes, then))

    def step(self):
        if self.committed:
            entries, self.committed = self.committed, []
            for _, then in entries:
                if then:
                    then()
        else:
            self.committed, self.queued = self.queued, []
            self.ledger.transact([change for changes, _ in self.committed for change in changes])


class Simulation:
    """One tick is one heartbeat."""

    def __init__(self, path, seed, faults, settings=()):
        self.random, self.faults, self.folder = random.Random(seed), faults, RunFolder(path)
        self.config = default_config([f"output={path}", *SETTINGS, *settings])
        self.now, self.pids = 0, iter(range(1, 1 << 30))
        self.workers, self.in_flight, self.deaths = {}, [], []
        self.started, self.seen = [], Counter()
        self.ledger = None
        self.folder.create()
        self.start_controller()

    def start_controller(self):
        """Whatever the last one had not committed is lost."""
        if self.ledger:
            self.ledger.close()
        self.ledger = Ledger(self.folder)
        self.ledger.rebuild_files()
        self.journal = SteppedJournal(self.ledger)
        inputs = SimpleNamespace(
            config=self.config, train_set=Tasks(10_000), eval_sets={"eval": Tasks(2)}, eval_setup=str
        )
        self.coordinator = Coordinator(inputs, self.ledger.history(), self.journal, self, lambda: self.now)

    def run_to_the_end(self, stop_after_step=None):
        while not self.coordinator.ended:
            self.now += 1
            assert self.now < 5000, f"stuck, waiting for {self.status().waiting_for}"
            self.replace_dead_workers()
            self.cause_faults()
            self.deliver()
            for worker in list(self.workers.values()):
                if worker.name in self.workers and worker.frozen_until <= self.now:
                    worker.tick()
            if self.coordinator.versions.committed == stop_after_step:
                self.coordinator.stop()
            self.coordinator.tick()
            for _ in range(self.random.randint(1, 4)):
                self.journal.step()
        self.coordinator.conclude()
        while self.journal.queued or self.journal.committed:
            self.journal.step()
        return self

    def resume(self, *settings):
        """As the same command would, with every process new."""
        self.config = default_config([f"output={self.folder.path}", *SETTINGS, *settings])
        self.workers, self.in_flight = {}, []
        self.start_controller()
        return self.run_to_the_end()

    def status(self):
        return run_status(self.coordinator, {}, 0, [])

    def query(self, sql, *values):
        assert not self.ledger._db.in_transaction
        return self.ledger._db.execute(sql, values).fetchall()

    def replace_dead_workers(self):
        alive = Counter(type(worker) for worker in self.workers.values())
        for kind, wanted in ((Generator, 2), (RewardWorker, 1), (TrainerRank, self.config.train.ranks)):
            if alive[kind] < wanted and self.random.random() < 0.5:
                worker = kind(self, next(self.pids))
                self.workers[worker.name] = worker

    def cause_faults(self):
        faults, draw = self.faults, self.random.random
        if self.workers and draw() < faults.worker_death:
            self.kill(self.random.choice(list(self.workers.values())))
        if self.workers and draw() < faults.worker_freeze:
            frozen = self.random.choice(list(self.workers.values()))
            frozen.frozen_until = self.now + self.random.randint(1, 3 * LEASE_TICKS)
        if draw() < faults.controller_crash:
            self.seen["controller crash"] += 1
            self.start_controller()

    def kill(self, worker):
        """A supervisor reports some deaths. The others show only as silence."""
        if self.workers.pop(worker.name, None):
            self.seen[f"dead {worker.role}"] += 1
            self.deaths += [events.Died(host="node", pid=worker.pid, how="died")] * self.random.randint(0, 1)

    def deliver(self):
        while self.deaths:
            self.coordinator.remove_dead_worker(self.deaths.pop())
        due = [message for message in self.in_flight if message[0] <= self.now]
        self.in_flight = [message for message in self.in_flight if message[0] > self.now]
        for _, sender, receiver, event in due:
            if receiver == "controller":
                self.coordinator.handle(sender, event)
            elif receiver in self.workers:
                self.workers[receiver].inbox.append(event)

    def transmit(self, sender, receiver, event):
        faults, draw = self.faults, self.random.random
        for _ in range(0 if draw() < faults.loss else 2 if draw() < faults.repeat else 1):
            self.in_flight.append(
                (self.now + self.random.randint(0, faults.longest_delay), sender, receiver, event)
            )

    # The coordinator's end of the bus.

    def send(self, worker, event):
        self.require_on_disk(worker, event)
        self.transmit("controller", worker, event)

    def broadcast(self, event):
        self.require_on_disk(None, event)
        for worker in self.workers:
            self.transmit("controller", worker, event)

    def close_work_queue(self, worker):
        pass

    def require_on_disk(self, worker, event):
        """Nothing is sent before what it rests on is committed."""
        group = "SELECT worker, state FROM groups WHERE 'g' || position || '.' || attempt = ?"
        version = "SELECT checksum FROM steps WHERE step = ? AND checksum NOT NULL"
        match event:
            case events.Generate(evaluation=False):
                assert self.query(group, event.lease)[0][0] == worker
            case events.Ack() if event.key.startswith("g"):
                assert self.query(group, event.key)[0][1] != "running"
            case events.Ack() if event.key.startswith("step/"):
                assert self.query(version, int(event.key[5:]))
            case events.Ack() if event.key.startswith("checkpoint/"):
                assert self.query("SELECT 1 FROM checkpoints WHERE step = ?", int(event.key[11:]))
            case events.Formation():
                assert self.query("SELECT 1 FROM incarnations WHERE number = ?", event.incarnation)
            case events.BatchReady():
                assert self.query("SELECT 1 FROM steps WHERE step = ?", event.step)
                assert self.folder.rollouts(event.step).exists()
            case events.PolicyVersion() if event.version:
                assert self.query(version, event.version) == [(event.checksum,)]
