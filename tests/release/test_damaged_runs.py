"""The release's run folders, which have few checksums and no history, can be repaired and branched."""

import random
import sqlite3
import sys
from contextlib import closing

import msgpack
import pytest

from areal_bus.config.load import load_config
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.resuming import gather_inputs, open_run, prepare_resume
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from tests.release import describe
from tests.release.test_runs import LAST_STEP, start_controller, start_workers
from tests.support.damage import contents, damage
from tests.support.processes import Call
from tests.support.runs import read_rows, succeed


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(describe.unpack(tmp_path))
    return tmp_path


def places(folder):
    with closing(Ledger(folder)) as ledger:
        return ledger.db.execute(
            "SELECT position, step FROM groups WHERE step NOT NULL ORDER BY 1"
        ).fetchall()


@pytest.mark.parametrize("name", ["finished", "stopped", "killed", "lora"])
def test_a_sound_folder_is_left_as_it_is(home, name):
    before = contents(home / "runs")
    prepare_resume(load_config(f"{name}.yaml"))
    assert "is sound" in Call("repair", f"runs/{name}").succeed()
    assert contents(home / "runs") == before


@pytest.mark.parametrize("way", ["flip a bit", "cut in half", "remove"])
def test_a_damaged_checkpoint_is_found_although_it_lists_no_digests(home, way):
    path = home / "runs/stopped/checkpoints/3/__0_0.distcp"
    if way == "flip a bit":  # in a weight: much of so small a file is padding
        weight = (home / "runs/stopped/weights/3/model.safetensors").read_bytes()[-16:]
        path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    else:
        damage(path, way, random.Random(1))
    with pytest.raises(Damaged, match=path.name):
        prepare_resume(load_config("stopped.yaml"))
    assert "up to step 3, starting from the initial model" in Call("repair", "runs/stopped").succeed()


@pytest.mark.parametrize("pruned", [0, 2])
def test_a_lost_ledger_and_run_json_are_made_again(home, pruned):
    folder, info = RunFolder(home / "runs/stopped"), RunFolder("runs/stopped").info()
    expected = places(RunFolder(describe.unpack(home / "second") / "runs/stopped"))
    for path in (folder.ledger, folder.run_info, *map(folder.rollouts, range(1, pruned + 1))):
        path.unlink()
    said = Call("repair", folder.path).succeed()
    assert ("No record is left of the tasks of 2 steps" in said) == bool(pruned)
    assert [(position, max(step, pruned)) for position, step in places(folder)] == [
        (position, max(step, pruned)) for position, step in expected
    ]
    prepare_resume(config := load_config("stopped.yaml"))
    assert open_run(gather_inputs(config)).model_fingerprint == info.model_fingerprint


def test_a_crash_in_the_migration_leaves_the_old_ledger_whole(home, monkeypatch):
    folder = RunFolder(home / "runs/killed")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("areal_bus.controller.row_checksum.compute_checksum", lambda db: 1 / 0)
        Ledger(folder)
    with closing(Ledger(folder)) as ledger:
        assert (ledger.found_format, len(ledger.held_groups())) == (1, 2)


def test_a_stored_reward_that_killed_the_release_does_not_kill_the_controller(home):
    folder = RunFolder(home / "runs/stopped")
    with closing(sqlite3.connect(folder.ledger)) as old, old:
        group = msgpack.unpackb(old.execute("SELECT body FROM pending").fetchone()[0])
        for answer in group["answers"]:
            answer["reward"] = -sys.float_info.max
        old.execute("UPDATE pending SET body = ?", (msgpack.packb(group),))
    with closing(Ledger(folder)) as ledger:
        history = ledger.history()
        assert not history.ready
        assert [group.state for group in ledger.held_groups()] == ["grading_failed"] * 2


@pytest.mark.slow
def test_a_branch_of_a_killed_run_trains_the_tasks_after_its_checkpoint(home, command):
    before = contents(home / "runs/killed")
    Call("branch", "runs/killed", "runs/new", "--step", 2).succeed()
    succeed(
        [start_controller(command, home, "killed", "output=runs/new", folder="new"), *start_workers(command)]
    )
    assert contents(home / "runs/killed") == before
    old, new = (read_rows(Call("rollouts", f"runs/{name}").succeed()) for name in ("killed", "new"))
    rows = {row["row"] for row in old if row["step"] in (1, 2)}, {row["row"] for row in new if row["step"]}
    assert sorted([*rows[0], *rows[1]]) == [0, *range(3, 3 * LAST_STEP + 2)]
