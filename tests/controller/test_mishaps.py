"""Repairs, branches and resumes that meet more than one damaged file, a kill, or a user's own changes."""

import itertools
import os
import random
import shutil
from contextlib import contextmanager, suppress

import pytest
from structlog.testing import capture_logs

from areal_bus.cli.arguments import other_folder_warning
from areal_bus.config.load import load_config
from areal_bus.controller import branching
from areal_bus.controller.branching import branch
from areal_bus.controller.repairing import Repair
from areal_bus.controller.resuming import prepare_resume
from areal_bus.errors import UserError
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from tests.controller.damaged_runs import SOME_FAULTS, audit_accounts, repair, simulation
from tests.controller.simulation import Faults
from tests.support.damage import WAYS, choose, contents, damage, require_nothing_deleted

SETTINGS = "train.steps=7", "keep.rollouts=1", "keep.checkpoints.best=0"


class Killed(BaseException):
    pass


@contextmanager
def killed_at_rename(number):
    count = itertools.count()

    def dying(rename):
        def rename_or_die(*paths):
            if next(count) >= number:
                raise Killed
            rename(*paths)

        return rename_or_die

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(os, "rename", dying(os.rename))
        patch.setattr(os, "replace", dying(os.replace))
        yield


@pytest.mark.parametrize("seed", range(6))
def test_a_repair_of_two_damages_may_be_killed_and_repeated(seed):
    chance = random.Random(seed)
    with simulation(seed, SOME_FAULTS, *SETTINGS) as run, capture_logs():
        run.run_until_killed(5)
        for kind in chance.sample(["ledger.sqlite", "checkpoints/*/weights", "weights/*/weights", None], 2):
            damage(choose(run.folder.path, chance, kind), chance.choice(WAYS), chance)
        before = contents(run.folder.path)
        with killed_at_rename(chance.randrange(12)):
            Repair(run.folder, lambda line: None).run()
        try:
            prepare_resume(run.config)
        except Damaged:
            repair(run.folder)
            require_nothing_deleted(before, run.folder.path)
            prepare_resume(run.config)
        audit_accounts(run.resume(*SETTINGS))


@pytest.fixture
def finished():
    with simulation(0, Faults()) as run:
        run.run_to_the_end().close()
        yield run


def settings_of_a_branch(run, *overrides):
    return load_config(run.folder.config, [f"output={run.folder.path.with_name('new')}", *overrides])


def test_a_file_that_has_become_a_folder_is_damage_and_so_is_the_reverse(finished):
    folder = finished.folder
    files = folder.ledger, folder.run_info, folder.status, folder.activity, folder.rollouts(5)
    for path in (*files, folder.path / "waiting"):
        if path.is_dir():
            shutil.rmtree(path)
            path.touch()
        else:
            path.unlink(missing_ok=True)
            path.mkdir()
        with pytest.raises(Damaged, match=f"{path.name} is a f.*, and should be a"):
            prepare_resume(finished.config)
        assert f"{path} is a f" in repair(folder)
    prepare_resume(finished.config)
    audit_accounts(finished.resume("train.steps=6"))


def test_a_users_own_files_are_neither_deleted_nor_taken_for_the_runs(finished):
    folder = finished.folder
    own = folder.path / "checkpoints/1.bak", folder.path / "weights/99.tar", folder.path.with_name(".new.env")
    for path in own:
        path.touch()
    assert "is sound" in repair(folder)
    branch(folder, settings_of_a_branch(finished), None)
    finished.resume("train.steps=6")
    assert all(path.exists() for path in own)


def test_neither_a_branch_nor_an_edit_of_the_runs_own_config_can_change_the_seed(finished):
    folder = finished.folder
    with pytest.raises(UserError, match="a branch cannot change seed"):
        branch(folder, settings_of_a_branch(finished, "seed=7"), None)
    folder.config.write_text(load_config(folder.config, ["seed=7"]).model_dump_json(exclude_defaults=True))
    with pytest.raises(UserError, match="a run with a different seed"):
        prepare_resume(load_config(folder.config))
    with pytest.raises(UserError, match="a branch cannot change seed"):
        branch(folder, settings_of_a_branch(finished), None)
    prepare_resume(finished.config)
    assert load_config(folder.config) == finished.config


def test_edits_of_the_runs_own_config_stay_when_one_of_them_is_overridden(finished):
    path = finished.folder.config
    edited = load_config(path, ["train.steps=6", "train.lr=0.5"])
    path.write_text(edited.model_dump_json(exclude_defaults=True))
    prepare_resume(load_config(path, ["train.lr=0.25"]))
    assert load_config(path) == edited


def test_the_config_of_a_copied_folder_warns_that_it_names_the_original(finished):
    copy = RunFolder(shutil.copytree(finished.folder.path, finished.folder.path.with_name("copy")))

    def warnings(path, *overrides):
        return other_folder_warning(str(path), list(overrides), load_config(path, overrides))

    assert f"add output={copy.path}" in warnings(copy.config)[0]
    assert not warnings(finished.folder.config) and not warnings(copy.config, "output=elsewhere")


def test_a_branch_that_has_never_run_is_named_in_the_advice(finished):
    branch(finished.folder, config := settings_of_a_branch(finished), None)
    RunFolder(config.output).ledger.unlink()
    with pytest.raises(Damaged, match=f"areal-bus repair {config.output}$"):
        prepare_resume(config)


@pytest.mark.parametrize("name", ["ledger.sqlite-wal", "weights"])
def test_a_run_that_moves_on_while_it_is_branched_is_not_damaged(name, monkeypatch):
    settings = "train={steps: 20, checkpoint_every: 1}", "keep.checkpoints={last: 1, best: 0}"
    with simulation(0, Faults(), *settings) as run:
        copy = shutil.copyfile

        def run_until(step):
            while run.coordinator.versions.checkpoints.newest_verified < step:
                run.tick()

        def copy_slowly(source, target):
            copy(source, target)
            if source.name == name:
                run_until(8)

        run_until(2)
        monkeypatch.setattr(shutil, "copyfile", copy_slowly)
        monkeypatch.setattr(run.folder, "has_controller", lambda: True)
        assert branch(run.folder, settings_of_a_branch(run), None) >= 2


def test_a_branch_does_not_replace_a_folder_that_was_made_while_it_copied(finished, monkeypatch):
    config, leave_stopped = settings_of_a_branch(finished), branching.leave_stopped
    other = RunFolder(config.output)
    monkeypatch.setattr(branching, "leave_stopped", lambda *given: (leave_stopped(*given), other.create()))
    with pytest.raises(UserError, match="exists already"):
        branch(finished.folder, config, None)
    assert other.logs.exists()


def test_too_few_steps_are_refused_before_anything_is_written():
    with simulation(0, Faults()) as run:
        while run.ledger.history().released < 2:
            run.tick()
        with pytest.raises(UserError, match=r"train.steps is 1, but .* has begun step 2"):
            prepare_resume(load_config(run.folder.config, ["train.steps=1"]))
