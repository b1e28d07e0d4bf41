"""Damage, repair, kept checkpoints and branches, over simulated runs."""

import random
import shutil
import sqlite3
import sys
from collections import Counter
from contextlib import closing, suppress

import pytest
from structlog.testing import capture_logs

from areal_bus import events
from areal_bus.config.load import default_config
from areal_bus.controller.branching import branch
from areal_bus.controller.divergence import diverged
from areal_bus.controller.inspection import copy_of_the_ledger
from areal_bus.controller.resuming import prepare_resume
from areal_bus.errors import UserError
from areal_bus.records import Answer, Group
from areal_bus.schedule.metrics import GroupFigures, batch_metrics
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_rollouts
from tests.controller import workers
from tests.controller.damaged_runs import (
    SOME_FAULTS,
    audit_accounts,
    damaged_run,
    follow_the_messages,
    repair,
    simulation,
)
from tests.controller.simulation import SETTINGS, Faults
from tests.support.damage import contents


@pytest.mark.slow
def test_whichever_file_is_damaged_the_messages_lead_to_a_finished_run():
    outcomes = sum((damaged_run(seed, times=3)[0] for seed in range(20)), Counter())
    assert {outcome for _, _, outcome in outcomes} == {"harmless", "warned", "repaired"}


@pytest.mark.parametrize("seed", range(8))
def test_what_a_crash_leaves_is_not_damage(seed):
    with simulation(seed, SOME_FAULTS, "train.steps=9", "train.checkpoint_every=1") as run:
        run.run_until_killed(seed + 1)
        before = contents(run.folder.path)
        assert "is sound" in repair(run.folder) and contents(run.folder.path) == before
        with capture_logs() as logs:
            prepare_resume(run.config)
        assert not logs


def test_no_flipped_bit_changes_what_the_ledger_says_or_what_a_batch_holds():
    with simulation(0, Faults()) as run:
        run.run_to_the_end().close()

        def rows():
            with copy_of_the_ledger(run.folder) as ledger:
                return list(ledger.db.iterdump())

        batch = run.folder.rollouts(2)
        for path, read, flips in (
            (run.folder.ledger, rows, 150),
            (batch, lambda: list(read_rollouts(batch)), 400),
        ):
            sound, expected, chance = path.read_bytes(), read(), random.Random(0)
            for place in chance.choices([place for place, byte in enumerate(sound) if byte], k=flips):
                path.write_bytes(
                    sound[:place] + bytes([sound[place] ^ 1 << chance.randrange(8)]) + sound[place + 1 :]
                )
                with suppress(Damaged, UserError):
                    assert read() == expected
            path.write_bytes(sound)


def test_a_changed_row_and_another_runs_ledger_are_damage():
    with simulation(0, Faults()) as run, simulation(1, SOME_FAULTS) as other:
        for each in (run, other):
            each.run_to_the_end().close()
        with closing(sqlite3.connect(run.folder.ledger)) as ledger, ledger:
            ledger.execute("UPDATE groups SET state = 'expired' WHERE position = 3")
        with pytest.raises(Damaged, match="does not match its checksum"):
            prepare_resume(run.config)
        shutil.copy(other.folder.ledger, run.folder.ledger)
        with pytest.raises(Damaged, match="belongs to another run"):
            prepare_resume(run.config)
        repair(run.folder)
        audit_accounts(run.resume("train.steps=6"))


def test_repair_goes_back_no_further_than_it_must():
    settings = "train.steps=9", "train.checkpoint_every=3", "keep.checkpoints.best=0"
    with simulation(0, Faults(), *settings) as run:
        run.run_to_the_end().close()
        shutil.rmtree(run.folder.checkpoint(9))
        (run.folder.path / ".status.json.killed.partial").write_text("even this is kept")
        assert "up to step 9, starting from the checkpoint of step 6" in repair(run.folder)
        run.folder.rollouts(8).write_bytes(b"")
        said = repair(run.folder)
        assert "from step 9 to step 7" in said and "The final model is set aside" in said
        assert not run.folder.final.exists() and list(run.folder.set_aside.glob("*/final"))
        audit_accounts(run.resume(*settings))


@pytest.mark.parametrize("seed", range(4))
def test_a_dropped_group_stays_dropped_when_its_answers_are_lost(seed):
    """Another task has taken its place, so the last step would have no room for both."""
    settings = "train={steps: 1, batch_size: 8}"
    with simulation(seed, Faults(no_signal=0.5), settings) as run:
        while not (dropped := run.query("SELECT position FROM groups WHERE state = 'no_signal'")):
            run.tick()
        run.coordinator.stop()
        run.run_to_the_end().close()
        for path in run.folder.numbered("waiting").values():
            path.write_bytes(b"")
        said = repair(run.folder)
        assert "is sound" in repair(run.folder)
        run.faults = Faults()
        audit_accounts(run.resume(settings))
        assert "stay dropped" in said
        stored = {rollout.lease: rollout for rollout in read_rollouts(run.folder.rollouts(1))}
        for (position,) in dropped:
            rollout = stored[f"g{position}.0"]
            assert (rollout.fate, rollout.group.answers) == ("no_signal", [])


def test_a_checkpoint_that_was_written_wrongly_displaces_none(monkeypatch):
    write = workers.TrainerRank.write

    def write_wrongly(self, target):
        checksum = write(self, target)
        if target.parts[-2:] == ("checkpoints", "4"):
            (self.run.folder.staged(self.incarnation, target) / "weights").write_text("x" * len(self.weights))
        return checksum

    monkeypatch.setattr(workers.TrainerRank, "write", write_wrongly)
    settings = "keep={rollouts: 1, checkpoints: {last: 1, best: 0}}"
    with simulation(0, Faults(), settings) as run:
        run.run_to_the_end()
        assert "checkpoint of step 4 is not used" in run.coordinator.retention.warnings[0]
        assert run.folder.checkpoint(2).exists()
        monkeypatch.undo()
        audit_accounts(run.resume(settings, "train.steps=6"))


@pytest.mark.parametrize("seed", range(8))
def test_a_branch_trains_every_task_that_its_parent_had_not_by_that_step(seed):
    settings = "train.steps=8", "keep.checkpoints.every=2", "staleness.max=3"
    with simulation(seed, SOME_FAULTS, *settings) as run:
        run.run_until_killed(7)
        parent, step = run.folder, seed % 4 * 2
        before, run.folder = contents(parent.path), RunFolder(parent.path.with_name("new"))
        branch(parent, run.config.model_copy(update={"output": str(run.folder.path)}), step)
        if seed > 4:
            shutil.rmtree(run.folder.weights(step))
            repair(run.folder)
        audit_accounts(run.resume(*settings))
        assert contents(parent.path) == before
        assert min(run.folder.numbered("rollouts")) == step + 1


def test_a_diverged_run_keeps_and_names_a_checkpoint_from_before_the_broken_weights():
    settings = "train={steps: 20, checkpoint_every: 1}", "keep.checkpoints={last: 1, best: 0}"
    with simulation(0, Faults(), *settings) as run:
        while run.coordinator.versions.checkpoints.newest_verified < 5:
            run.tick()
        version = run.coordinator.versions.committed
        run.coordinator.handle(
            next(iter(run.coordinator.team.members)), events.Diverged(key="", version=version, reason="why.")
        )
        status, path = run.run_to_the_end().status(), run.folder.path
        assert status.state == "failed" and "diverged: why." in status.error
        assert f"areal-bus branch {path} {path}-from-{version - 1} --step {version - 1}" in status.error
        assert run.folder.checkpoint(version - 1).exists() and run.folder.weights(version - 1).exists()


def test_the_advised_learning_rate_is_lower_and_plausible():
    assert [diverged("why", "run", 0, lr).rpartition("=")[2] for lr in (3e-5, 1e6)] == ["1e-05", "1e-06"]


def test_a_damaged_final_model_is_named_before_a_longer_run_replaces_it():
    with simulation(0, Faults()) as run:
        run.run_to_the_end().close()
        (run.folder.final / "weights").write_text("")
        run.config = default_config([f"output={run.folder.path}", *SETTINGS, "train.steps=6"])
        assert follow_the_messages(run, run.folder.final / "weights") == "warned"


def test_the_largest_rewards_do_not_overflow_the_metrics():
    group = Group(answers=[Answer.of([1], [-1], [0], -sys.float_info.max)] * 4)
    assert batch_metrics(1, [("trained", GroupFigures.of(group))])["reward_mean"] == -sys.float_info.max


def test_a_broadcast_waits_neither_for_a_batch_to_be_written_nor_for_files_to_be_deleted():
    with simulation(0, Faults(), "train.steps=9") as run:
        _, _, batches, checks, deleting, *_ = run.storage.journals
        checks.step = deleting.step = lambda: None
        while run.coordinator.versions.committed < 4:
            run.tick()
        batches.step, heard = lambda: None, []
        run.transmit = lambda sender, receiver, event, send=run.transmit: (
            heard.append(event),
            send(sender, receiver, event),
        )
        for _ in range(30):
            run.tick()
        assert batches.queued and deleting.queued
        versions = [event.version for event in heard if isinstance(event, events.PolicyVersion)]
        assert len(versions) >= 30 * len(run.workers) and versions[-1] == run.coordinator.versions.committed
