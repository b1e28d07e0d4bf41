"""Damaged run folders, with real processes. tests/controller/test_damage.py tries many more."""

import random
import shutil
from copy import deepcopy

import pytest

from tests.support.audit import audit
from tests.support.damage import contents, damage, lasting
from tests.support.damaged_runs import DamagedRun
from tests.support.models import plain_model
from tests.support.processes import Call
from tests.support.runs import WORKERS, announce_the_end_briefly

FAULTS = {
    "the ledger": [
        ("finish", "ledger.sqlite", "empty"),
        ("kill", "ledger.sqlite-wal", "remove"),
        ("stop", "ledger.sqlite", "cut in half"),
    ],
    "the weights": [
        ("stop", "weights/*/model.safetensors", "flip a bit"),
        ("stop", "checkpoints/*/__0_0.distcp", "flip a bit"),
        ("kill", "run.json", "remove"),
    ],
}


@pytest.mark.parametrize("name", FAULTS)
def test_after_each_damage_the_messages_lead_to_a_finished_run_with_every_group_accounted_for(run, name):
    outcomes = DamagedRun(run, seed=0).play(FAULTS[name])
    assert {outcome for _, _, outcome in outcomes} <= {"repaired", "warned"}


def test_train_refuses_to_go_on_without_the_ledger_and_repair_loses_no_step(run):
    run.finish("train.checkpoint_every=2")
    metrics = run.metrics()
    run.folder.ledger.write_bytes(b"")
    before = lasting(contents(run.folder.path))
    refused = Call("train", run.config, "train.steps=5")
    assert refused.wait() == 1 and f"{run.folder.ledger} is damaged" in refused.err
    assert f"areal-bus repair '{run.folder.path}'" in refused.err
    assert lasting(contents(run.folder.path)) == before
    assert "built again" in Call("repair", run.folder.path).succeed()
    assert (run.status().state, run.metrics()) == ("finished", metrics)

    final = deepcopy(plain_model(run.folder.final).state_dict())  # it maps the file
    plain_model.cache_clear()
    damage(run.folder.final / "model.safetensors", "flip a bit", random.Random(0))
    refused = Call("train", run.config)
    assert refused.wait() == 1 and "final/model.safetensors is damaged" in refused.err
    Call("repair", run.folder.path).succeed()
    shutil.rmtree(run.folder.weights(3))
    assert "writes the weights of step 3 again" in Call("repair", run.folder.path).succeed()
    run.finish()
    assert all(
        weight.equal(final[name]) for name, weight in plain_model(run.folder.final).state_dict().items()
    )
    assert "is sound" in Call("repair", run.folder.path).succeed()
    audit(run)


@pytest.mark.parametrize("name", ["rollouts/3.msgpack", "checkpoints/2/__0_0.distcp"])
def test_a_bit_that_flips_after_the_run_has_started_is_not_trained_on(run, name):
    run.finish("train.checkpoint_every=2")
    shutil.rmtree(run.folder.checkpoint(3))
    assert "replays the stored batches up to step 3" in Call("repair", run.folder.path).succeed()
    controller = run.controller("train.steps=4", prepare=(announce_the_end_briefly,))
    damage(run.folder.path / name, "flip a bit", random.Random(1))
    for role in WORKERS:
        run.worker(role)
    assert controller.wait() == 1 and f"{name} is damaged" in controller.err
    assert "areal-bus repair" in run.status().error and len(run.metrics()) == 3


def test_repair_refuses_a_live_run_and_a_folder_that_holds_none(run, tmp_path):
    run.controller()
    assert "has a running controller" in Call("repair", run.folder.path).refuse()
    assert "not a run folder" in Call("repair", tmp_path).refuse()
    assert "no such file" in Call("repair", tmp_path / "nowhere").refuse()
