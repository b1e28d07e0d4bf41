"""The trainer writes versions and checkpoints beside its next step."""

import itertools
import os
import shutil
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from areal_bus import load_config
from areal_bus.learning.learner import Learner
from areal_bus.store.rollouts import read_batch
from tests.support.audit import audit
from tests.support.processes import sabotage, until
from tests.support.runs import WORKERS, read_rows, succeed
from tests.support.teams import on_ranks
from tests.support.writes import assert_same_writes

STEPS = 4


def hold_writes_until_the_next_backward_pass_is_done(copies):
    from areal_bus.learning import checkpoints, learner

    passes_done, written, steps = defaultdict(threading.Event), [0], itertools.count(1)
    passes_done[1].set()  # version 0 has no step beside it, and nor has the last
    passes_done[STEPS + 1].set()
    update, publish, write = Learner._update, learner.publish, checkpoints.write

    def release_and_update(self, loss):
        passes_done[step := next(steps)].set()
        with self.optimizer.register_step_pre_hook(lambda *_: print(step, written[-1], flush=True)):
            return update(self, loss)

    def publish_late(model, target, version):
        assert passes_done[version + 1].wait(60), "training waits for the version"
        return publish(model, target, version)

    def write_and_copy(state, target, step, ranks):
        write(state, target, step, ranks)
        if ranks.is_leader:
            shutil.copytree(target, copies / str(step))
        written.append(step)

    Learner._update, learner.publish, checkpoints.write = release_and_update, publish_late, write_and_copy


def write_each_step_in_turn(ranks, folder, expected):
    config = load_config(folder.config)
    learner = Learner(config, Path(config.model), False, ranks)
    for step in range(1, STEPS + 1):
        learner.step(read_batch(folder.rollouts(step)), step)
        learner.publish(expected / f"version-{step}", step)
        learner.save(expected / f"checkpoint-{step}", step)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_runs_while_the_last_is_written_and_only_its_update_waits(run, tmp_path, ranks):
    controller = run.controller(f"train={{steps: {STEPS}, ranks: {ranks}, checkpoint_every: 1}}")
    hold = hold_writes_until_the_next_backward_pass_is_done, tmp_path / "copies"
    trainers = [run.worker("trainer", prepare=hold) for _ in range(ranks)]
    succeed([controller, *trainers, run.worker("generator"), run.worker("reward")])
    for trainer in trainers:
        assert trainer.out.splitlines() == [f"{step} {step - 1}" for step in range(1, STEPS + 1)]
    on_ranks(ranks, tmp_path, write_each_step_in_turn, run.folder, tmp_path)
    for step in range(1, STEPS + 1):
        found = run.folder.weights(step), tmp_path / "copies" / str(step)
        assert_same_writes(*found, tmp_path / f"version-{step}", tmp_path / f"checkpoint-{step}")
    assert all(row["write_wait_s"] > 0 and row["publish_s"] > 0 for row in run.metrics()[1:])
    assert "kernels=" in trainers[0].err


def crash_in_step_2_once_version_1_is_committed(metrics):
    from areal_bus_roles import trainer

    from areal_bus.learning import learner

    has_begun, read, publish = threading.Event(), trainer.read_batch, learner.publish

    def read_or_crash(path):
        if path.stem == "2":
            has_begun.set()
            until(metrics.read_text)
            os._exit(9)
        return read(path)

    trainer.read_batch = read_or_crash
    learner.publish = lambda model, target, version: (
        (not version or has_begun.wait(60)) and publish(model, target, version)
    )


def test_a_crash_is_blamed_on_the_step_in_hand_though_the_last_was_reported_later(run):
    controller = run.controller("recovery.max_attempts=1", "bus.lease_s=1")
    run.worker("reward"), run.worker("generator")
    crash = crash_in_step_2_once_version_1_is_committed, run.folder.metrics
    assert run.worker("trainer", prepare=crash).wait() == 9
    run.worker("trainer")
    assert controller.wait() == 1 and "train.skip_steps=[2]" in controller.err


def test_a_checkpoint_that_keeps_failing_is_not_blamed_on_the_next_batch(run):
    controller = run.controller("recovery.max_attempts=2", "train.checkpoint_every=1")
    others = [run.worker("reward"), run.worker("generator")]
    until(lambda: run.status().ready_groups == 6)
    for _ in range(3):
        trainer = run.worker("trainer", prepare=(sabotage, "areal_bus.learning.checkpoints", "write"))
        assert trainer.wait() == 1 and "sabotaged" in trainer.err
    succeed([controller, *others, run.worker("trainer")])
    audit(run)


def test_generators_are_not_told_that_the_trainer_waits_while_it_writes_their_version(run, command):
    controller = run.controller("staleness.max=0")
    tap = command("tap", run.folder.path, "--json", "--quiet")  # without resent reports
    until(lambda: tap.out)
    succeed([controller, tap, *map(run.worker, WORKERS)])
    waits, at_each_version = None, []
    for event in read_rows(tap.out):
        waits = event["waits"] if event["event"] == "TrainerWaits" else waits
        at_each_version += [waits] * (event["event"] == "StepDone")
    assert set(at_each_version) == {False}
