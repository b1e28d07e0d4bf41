"""A whole run in one process: the real coordinator and ledger, a fake clock, and a bus that misbehaves."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from areal_bus import events
from areal_bus.config.load import default_config
from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.journal import Journal
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.status import run_status
from areal_bus.controller.storage import Storage
from areal_bus.records import Task
from areal_bus.store.data_record import DataRecord, write_data_record
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.store.history import Outcome
from tests.controller.moving_workers import Borrower, MovingGenerator, mean_length
from tests.controller.workers import Generator, RewardWorker, TrainerRank

LEASE_TICKS = 8
SETTINGS = [
    *("train.steps=4", "train.batch_size=2", "train.checkpoint_every=2", "rollout.group_size=1"),
    *("data.shuffle=false", "data.eval=builtin:word_problems/test", "eval.every=2", "keep.rollouts=all"),
    *(f"bus.lease_s={LEASE_TICKS}", "recovery.max_attempts=99"),
]
# With these, answers are saved, spread, moved and lent, and the longest tasks start first.
MOVING = ["rollout.group_size=3", "generator.long_answer_tokens=2", "train.batch_size=5"]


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


class SteppedJournal(Journal):
    """As controller/journal.py, but in two steps, so that a crash can fall before, between or after them."""

    def __init__(self, transact):
        self.transact, self.queued, self.committed = transact, [], []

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
            self.transact([change for changes, _ in self.committed for change in changes])


class Simulation:
    """One tick is one heartbeat."""

    def __init__(self, path, seed, faults, settings=()):
        self.random, self.faults, self.folder = random.Random(seed), faults, RunFolder(path)
        self.config = default_config([f"output={path}", *SETTINGS, *settings])
        self.now, self.pids = 0, iter(range(1, 1 << 30))
        self.workers, self.in_flight, self.deaths = {}, [], []
        self.started, self.seen = [], Counter()
        self.ledger, self.published = None, {}  # the weights, by their checksum
        self.folder.create()
        self.start_controller()

    def start_controller(self):
        """Whatever the last one had not committed is lost."""
        if self.ledger:
            self.close()
        if not self.folder.holds_a_run():
            self.folder.write_info(RunInfo(id="run", model_fingerprint="model", data_fingerprint="data"))
            write_data_record(self.folder, DataRecord(fingerprint="data"))
            self.folder.lock.path.touch()
        self.folder.config.write_text(self.config.model_dump_json(exclude_defaults=True))
        self.ledger = Ledger(self.folder)
        self.ledger.transact([self.ledger.adopt_restored_version, self.ledger.remember_files])
        self.ledger.rebuild_files()
        max_bytes = 2048 if self.moves_answers else 1 << 20  # so few that saved tokens go to disk
        self.storage = Storage(self.ledger, SteppedJournal(self.ledger.transact), max_bytes, SteppedJournal)
        inputs = SimpleNamespace(
            config=self.config, train_set=Tasks(10_000), eval_sets={"eval": Tasks(2)}, eval_setup=str
        )
        self.coordinator = Coordinator(inputs, self.ledger.history(), self.storage, self, lambda: self.now)
        if self.moves_answers:
            self.pretend_an_earlier_epoch(self.coordinator.task_memory)

    @property
    def moves_answers(self):
        return self.config.generator.long_answer_tokens == 2

    def pretend_an_earlier_epoch(self, memory):
        for row in range(100):
            memory.note(row, Outcome(None, mean_length(row, self.config.answers_per_task)))

    def close(self):
        self.ledger.close()

    def run_until_killed(self, step):
        """Every process dies at once, a little after that step, and so the ledger is not closed."""
        while self.coordinator.versions.committed < step:
            self.tick()
        for _ in range(self.random.randrange(4)):
            self.tick()
        unclosed = {path: path.read_bytes() for path in self.folder.ledger_files if path.exists()}
        self.close()
        for path, data in unclosed.items():
            path.write_bytes(data)

    def run_to_the_end(self, stop_after_step=None):
        while not self.coordinator.ended:
            self.tick(stop_after_step)
        self.coordinator.conclude()
        self.save_status()
        while busy := [journal for journal in self.storage.journals if journal.queued or journal.committed]:
            busy[0].step()
        return self

    def save_status(self):
        self.storage.journal.write(
            partial(self.ledger.write_file, self.folder.status, self.status().model_dump_json())
        )

    def tick(self, stop_after_step=None):
        self.now += 1
        assert self.now < 5000, f"stuck, waiting for {self.status().waiting_for}"
        self.replace_dead_workers()
        self.cause_faults()
        self.deliver()
        for worker in list(self.workers.values()):
            if worker.name in self.workers and worker.frozen_until <= self.now:
                worker.tick()
        if self.coordinator.versions.committed >= (stop_after_step or math.inf):
            self.coordinator.stop()
        self.coordinator.tick()
        for journal in self.storage.journals:
            for _ in range(self.random.randint(1, 4)):
                journal.step()

    def resume(self, *settings):
        self.restart(*settings)
        return self.run_to_the_end()

    def restart(self, *settings):
        """As the same command would, with every process new."""
        self.config = default_config([f"output={self.folder.path}", *SETTINGS, *settings])
        self.workers, self.in_flight = {}, []
        self.start_controller()
        self.save_status()

    def status(self):
        return run_status(self.coordinator, {}, 0, [])

    def query(self, sql, *values):
        assert not self.ledger.db.in_transaction
        return self.ledger.db.execute(sql, values).fetchall()

    def replace_dead_workers(self):
        alive = Counter(type(worker) for worker in self.workers.values())
        generators = ((MovingGenerator, 3), (Borrower, 1)) if self.moves_answers else ((Generator, 2),)
        for kind, wanted in (*generators, (RewardWorker, 1), (TrainerRank, self.config.train.ranks)):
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
