"""Runs under seeded faults, with answers that are saved, spread and lent, and with adaptive sampling."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from areal_bus.cli import run as run_command
from areal_bus.system.devices import BORROWS_A_DEVICE
from tests.support.audit import audit
from tests.support.forking import fork_roles
from tests.support.processes import Call, until
from tests.support.runs import questions, write_rows
from tests.support.token_log import kept_and_lost, log_tokens, sampled_tokens

ROLES = ("controller", "generator", "reward", "trainer")
FAULTS = [
    *((kind, role) for kind in ("kill", "freeze", "partition") for role in ROLES),
    ("kill", "all"),
    ("kill in a checkpoint", "trainer"),
    ("kill in a publish", "trainer"),
    ("freeze, replace and wake", "trainer"),
]
LEASE_S, STEPS_PER_FAULT, TASKS = 2.0, 6, 40
SLOW_STEP_S, SLOW_STEPS = 0.05, 7  # so that answers outlast a few heartbeats


def all_features(run):
    """Every other task gives no signal."""
    rows = [row | ({"grading": "constant"} if n % 2 else {}) for n, row in enumerate(questions(TASKS))]
    write_rows(run.data, rows)
    return "generator.long_answer_tokens=1", "data.sampling=adaptive", "generator.max_concurrent=8"


def features_used(run):
    """Counts from a finished run, to show that its audit has covered them."""
    kept, _ = kept_and_lost(run)
    tries = Counter(epoch for epoch, _ in {(row["epoch"], row["row"]) for row in run.rollouts()})
    return Counter(
        {
            "tokens": len(kept),
            "continued": sum(token.is_continued for token in kept),
            "away": sum(token.is_away for token in kept),
            "lent": sum(token.is_lent for token in kept),
            "turns skipped": sum(TASKS - tries[epoch] for epoch in range(max(tries))),
        }
    )


def decode_slowly_when_told(folder):
    from areal_bus.engines.torch_engine import TorchEngine

    step = TorchEngine._step

    def slow_step(self, arrived):
        time.sleep(SLOW_STEP_S * (Path(folder) / "slow").exists())
        return step(self, arrived)

    TorchEngine._step = slow_step
    log_tokens(folder)


def die_in_a_write_when_told(folder):
    """After the data and before what completes it: a checkpoint's metadata, or a version's manifest."""
    from torch.distributed.checkpoint import FileSystemWriter

    from areal_bus.weights import publish

    def armed(real, name):
        def write(*arguments, **options):
            if (order := Path(folder) / name).exists():
                order.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        return write

    FileSystemWriter.finish = armed(FileSystemWriter.finish, "kill in a checkpoint")
    publish.write_manifest = armed(publish.write_manifest, "kill in a publish")


def hold_steps_back(folder):
    """No step past the number in a file is trained, so that the run outlasts its faults."""
    from areal_bus.learning.learner import Learner

    publish = Learner.publish

    def publish_when_allowed(self, target, version):
        until(lambda: (Path(folder) / "allowed").stat().st_size >= version, 600)
        return publish(self, target, version)

    Learner.publish = publish_when_allowed
    die_in_a_write_when_told(folder)
    # A rank that starts over is a new process, which needs all this again.
    again = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import {__name__} as chaos; chaos.hold_steps_back({str(folder)!r})
from areal_bus.cli.app import main; main()
"""
    run_command.python_module = lambda _, *arguments: [sys.executable, "-c", again, *arguments]


class Chaos:
    """Each process has a host of its own, and nobody reports a death. `generator-2` is a borrower."""

    def __init__(self, run, network, seed, faults, ranks=1, transport="disk"):
        self.run, self.network, self.faults = run, network, faults
        self.random = random.Random(seed)
        names = [
            "controller",
            "reward",
            *(f"generator-{n}" for n in range(3)),
            *(f"trainer-{n}" for n in range(ranks)),
        ]
        self.hosts = {
            name: network.add(name.replace("generator", "g").replace("controller", "c")) for name in names
        }
        self.steps = STEPS_PER_FAULT * (len(faults) + 2)
        self.settings = [
            f"train={{steps: {self.steps}, ranks: {ranks}, checkpoint_every: 4}}",
            f"bus.lease_s={LEASE_S}",
            f"weights={{transport: {transport}, cache: {run.home}/cache}}",
            f"staleness.max={self.random.choice([0, 1, 2, 4])}",
            f"seed={seed}",
            *all_features(run),
            "eval.every=5",
            run.eval_set(questions(3)),
        ]
        self.processes = {}
        self._allow(STEPS_PER_FAULT)

    def play(self):
        """Returns the faults made, and the fates of the groups."""
        for name in self.hosts:
            self._start(name)
        for number, (kind, role) in enumerate(self.faults, 1):
            self._reach(number * STEPS_PER_FAULT - self.random.randrange(1, 3))
            if kind.startswith("kill in"):  # now, while a checkpoint is still to come
                (self.run.home / kind).touch()
            name = self.random.choice([host for host in self.hosts if role in ("all", _role_of(host))])
            if role in ("controller", "generator", "all"):
                self._reach_mid_answer(name, (number + 1) * STEPS_PER_FAULT)
            self._allow((number + 1) * STEPS_PER_FAULT)
            time.sleep(0.1 * self.random.random())  # to land anywhere in a step
            self._strike(kind, role, name)
            (self.run.home / "slow").unlink(missing_ok=True)
        self._allow(self.steps)
        self.processes["controller"].succeed()
        assert [row["step"] for row in self.run.evals()] == sorted({*range(0, self.steps, 5), self.steps})
        return Counter(self.faults), audit(self.run)

    def _start(self, name):
        host, role = self.hosts[name], _role_of(name)
        if role == "controller":
            self.processes[name] = self.run.controller(
                *self.settings, "--bind", f"tcp://{host.address}:*", host=host
            )
        else:
            prepare = {"trainer": hold_steps_back, "generator": decode_slowly_when_told}.get(role)
            self.processes[name] = self.run.worker(
                role,
                host=host,
                prepare=prepare and (prepare, self.run.home),
                environment={BORROWS_A_DEVICE: "1"} if name == "generator-2" else None,
            )

    def _allow(self, step):
        with (self.run.home / "allowed").open("ab") as file:
            file.truncate(step)

    def _reach(self, step):
        def reached():
            for name, process in self.processes.items():
                assert process.running, f"{name} ended by itself:\n{process.err[-3000:]}"
            # A trainer that was started for the last fault must have joined before it meets the next.
            ranks = [process for name, process in self.processes.items() if name.startswith("trainer")]
            return len(self.run.metrics()) >= step and all("model loaded" in rank.err for rank in ranks)

        until(reached)

    def _reach_mid_answer(self, name, last_step):
        """Until a generator has taken a few slow steps. The victim's count, if it gets work in time."""
        (self.run.home / "slow").touch()
        since, victim = time.monotonic(), self.processes[name].pid
        self._allow(last_step)

        def reached():
            steps = {(token.pid, token.time) for token in sampled_tokens(self.run) if token.time > since}
            counts = Counter(pid for pid, _ in steps)
            time.sleep(SLOW_STEP_S)
            if name.startswith("generator") and counts.total() < 4 * SLOW_STEPS:
                counts = Counter({victim: counts[victim]})
            return max(counts.values(), default=0) >= SLOW_STEPS or len(self.run.metrics()) >= last_step

        until(reached)

    def _strike(self, kind, role, name):
        victim = self.processes[name]
        away_s = LEASE_S * self.random.choice([0.4, 1.3])  # within a lease, or past it
        if kind == "kill":
            doomed = list(self.hosts) if role == "all" else [name]
            for host in doomed:
                self.processes[host].kill()
            for host in doomed:
                self._start(host)
        elif kind == "freeze":
            victim.signal(signal.SIGSTOP)
            time.sleep(away_s)
            victim.signal(signal.SIGCONT)
        elif kind == "partition":
            self.network.plug(self.hosts[name], False)
            time.sleep(away_s)
            self.network.plug(self.hosts[name], True)
        elif kind == "freeze, replace and wake":
            victim.signal(signal.SIGSTOP)
            self._start(name)
            self.processes[name].wait_for_log("model loaded")
            victim.signal(signal.SIGCONT)
            assert victim.wait() != 0
        else:
            self._start(
                until(lambda: next((host for host in self.hosts if not self.processes[host].running), None))
            )


def _role_of(name):
    return name.partition("-")[0]


def change_the_split_when_told(folder):
    from areal_bus.schedule.rebalancing import Change, Rebalancer

    def observe(self, step, steps_left):
        with suppress(FileNotFoundError):
            (Path(folder) / "change").unlink()
            return Change(3 - self.ranks, "it was told to")
        return None

    Rebalancer.observe = observe
    decode_slowly_when_told(folder)
    fork_roles()


class ChangingSplit:
    """Under `train`, three devices go between one rank and two, and a process is killed in each change."""

    VICTIMS = (*ROLES, "borrower")

    def __init__(self, run, seed, victims):
        self.run, self.random, self.victims = run, random.Random(seed), victims
        self.settings = [
            *all_features(run),
            "cluster.rebalance=true",
            "generator.workers=2",
            "train.checkpoint_every=4",
            "recovery.backoff_s=0.1",
            f"staleness.max={self.random.choice([0, 1, 2, 4])}",
            f"seed={seed}",
        ]

    def play(self):
        """Returns the number of changes, and the fates of the groups."""
        run = self.run
        (run.home / "slow").touch()
        training = self._train(9999)
        for role in self.victims:
            self._take_steps(training, 3)
            changes = self._changes()
            (run.home / "change").touch()
            self._wait(training, lambda before=changes: self._changes() > before)
            time.sleep(1.5 * self.random.random())  # to land anywhere in the change, or just after it
            self._wait(training, lambda role=role: self._kill(training, role))
        self._take_steps(training, 3)
        Call("stop", run.folder.path).succeed()
        training.wait()
        self._train(len(run.metrics()) + 8).succeed()  # past the groups that had been started
        return self._changes(), audit(run)

    def _train(self, steps):
        prepare = change_the_split_when_told, self.run.home
        return self.run.command(
            "train", self.run.config, *self.settings, f"train.steps={steps}", prepare=prepare
        )

    def _wait(self, training, condition):
        until(lambda: not training.running or condition())
        assert training.running, training.err

    def _take_steps(self, training, count):
        last = len(self.run.metrics()) + count
        self._wait(training, lambda: len(self.run.metrics()) >= last)

    def _changes(self):
        file = self.run.folder.splits
        return len(json.loads(file.read_text())) if file.exists() else 0

    def _kill(self, training, role):
        """False if the role has no process just now."""
        status = self.run.status()
        pids = [
            worker.pid
            for worker in status.workers
            if role == ("borrower" if worker.name in status.split.borrowers else worker.role)
        ]
        pids = [self.run.folder.info().pid] if role == "controller" else pids
        with suppress(IndexError, psutil.NoSuchProcess):
            self.random.choice([process for process in training.descendants() if process.pid in pids]).kill()
            return True
        return False
