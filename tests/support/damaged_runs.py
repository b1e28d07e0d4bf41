"""A real run that is stopped, killed or finished again and again, and each time loses part of a file."""

import random
import signal
from collections import Counter

from tests.support.audit import audit
from tests.support.damage import WAYS, choose, contents, damage, kind_of, lasting, require_nothing_deleted
from tests.support.processes import Call, until
from tests.support.runs import WORKERS, announce_the_end_briefly, questions, succeed, write_rows


class DamagedRun:
    def __init__(self, run, seed, ranks=1):
        self.run, self.chance, self.ranks, self.steps = run, random.Random(seed), ranks, 0
        self.spares, self.damaged_at = {}, {}  # the audit needs every batch and version, and a run does not
        write_rows(run.data, questions(500))
        self.settings = [
            f"train={{checkpoint_every: {self.chance.choice([1, 2, 5])}, ranks: {ranks}}}",
            f"staleness.max={self.chance.choice([1, 2])}",
            "eval.every=3",
            run.eval_set(questions(2)),
        ]

    def play(self, faults):
        """Each is an ending, a kind of file and a way, with None for any. Counts what came of them."""
        outcomes, (controller, _) = Counter(), self._resume(None)
        for ending, kind, way in faults:
            self._end(controller, ending or self.chance.choice(["stop", "kill", "finish"]))
            self._keep_spares()
            path, way = choose(self.run.folder.path, self.chance, kind), way or self.chance.choice(WAYS)
            damage(path, way, self.chance)
            self.damaged_at[path] = path.exists() and path.stat().st_mtime_ns
            controller, outcome = self._resume(path)
            outcomes[kind_of(self.run.folder.path, path), way, outcome] += 1
        self._end(controller, "finish")
        self._keep_spares()
        self._audit()
        return outcomes

    def _resume(self, damaged):
        run = self.run
        before = lasting(contents(run.folder.path))
        self.steps = max(self.steps + 1, max(run.folder.numbered("weights"), default=0) + 8)
        arguments = "--config", run.config, *self.settings, f"train.steps={self.steps}"

        def start():
            started = run.command(
                "run", "--role", "controller", *arguments, prepare=(announce_the_end_briefly,)
            )
            until(lambda: "join with" in started.err or not started.running)
            return started

        controller = start()
        if controller.running:
            # Earlier damage that needed no repair is named again, and must not count for this one.
            return controller, "warned" if f"{damaged} " in controller.err else "harmless"
        message = controller.err
        named = "ledger.sqlite" if damaged.name.startswith("ledger") else damaged.parent.name
        assert controller.wait() and "areal-bus repair" in message and named in message, message
        assert "Traceback" not in message and lasting(contents(run.folder.path)) == before, message
        if "move it away" in message:
            damaged.rename(run.home / "moved-away")
        before = contents(run.folder.path)
        Call("repair", run.folder.path).succeed()
        require_nothing_deleted(before, run.folder.path)
        controller = start()
        assert controller.running, controller.err
        return controller, "repaired"

    def _end(self, controller, ending):
        run, reached = self.run, len(self.run.metrics())
        roles = [controller, *(run.worker(role) for role in (*WORKERS, *["trainer"] * (self.ranks - 1)))]
        if ending != "finish":
            until(lambda: len(run.metrics()) >= reached + 2 or not all(role.running for role in roles))
        if ending == "kill":
            assert len(run.metrics()) >= reached + 2, [role.err for role in roles]
            for role in roles:
                role.kill()
            return
        if ending == "stop" and controller.running:
            controller.signal(signal.SIGTERM)
        succeed(roles)

    def _keep_spares(self):
        """Of each file that the run has written since last time, and so not of one that we damaged."""
        for name in ("rollouts", "weights"):
            for path, data in contents(self.run.folder.path / name).items():
                if path.stat().st_mtime_ns != self.damaged_at.get(path):
                    self.spares[path] = data

    def _audit(self):
        for path, data in self.spares.items():
            if int(path.relative_to(self.run.folder.path).parts[1].partition(".")[0] or 0) <= self.steps:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
        audit(self.run)
