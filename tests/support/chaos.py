"""One run under seeded faults. Each process has a host of its own, and nobody reports a death."""

import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from areal_bus.cli import run as run_command
from tests.support.audit import audit
from tests.support.processes import until
from tests.support.runs import questions

ROLES = ("controller", "generator", "reward", "trainer")
FAULTS = [
    *((kind, role) for kind in ("kill", "freeze", "partition") for role in ROLES),
    ("kill", "all"),
    ("kill in a checkpoint", "trainer"),
    ("kill in a publish", "trainer"),
    ("freeze, replace and wake", "trainer"),
]
LEASE_S, STEPS_PER_FAULT = 2.0, 6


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
    def __init__(self, run, network, seed, faults, ranks=1, transport="disk"):
        self.run, self.network, self.faults = run, network, faults
        self.random = random.Random(seed)
        names = [
            "controller",
            "reward",
            "generator-0",
            "generator-1",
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
            "generator.max_concurrent=8",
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
            self._allow((number + 1) * STEPS_PER_FAULT)
            time.sleep(0.1 * self.random.random())  # to land anywhere in a step
            self._strike(kind, role)
        self._allow(self.steps)
        self.processes["controller"].succeed()
        assert [row["step"] for row in self.run.evals()] == sorted({*range(0, self.steps, 5), self.steps})
        return Counter(self.faults), audit(self.run)

    def _start(self, name):
        host, role = self.hosts[name], name.partition("-")[0]
        if role == "controller":
            self.processes[name] = self.run.controller(
                *self.settings, "--bind", f"tcp://{host.address}:*", host=host
            )
        else:
            prepare = (hold_steps_back, self.run.home) if role == "trainer" else None
            self.processes[name] = self.run.worker(role, host=host, prepare=prepare)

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

    def _strike(self, kind, role):
        name = self.random.choice([host for host in self.hosts if role in ("all", host.partition("-")[0])])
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
