"""Evaluations' answers in the run folder, over simulated runs."""

import asyncio
import shutil

import pytest
from structlog.testing import capture_logs

from areal_bus.controller.branching import branch
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.resuming import prepare_resume
from areal_bus.errors import UserError
from areal_bus.records import Answer, Group
from areal_bus.store.evaluations import EvaluatedGroup, evaluation_path, read_evaluation, stored_evaluations
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows
from tests.controller.damaged_runs import audit_accounts, repair, simulation
from tests.controller.simulation import Faults


def steps_with_answers(folder):
    """Each has every task once, as that step's weights answered it."""
    for stored in stored_evaluations(folder):
        groups = list(read_evaluation(stored.path))
        assert [found.row for found in groups] == [0, 1]
        answers = [answer for found in groups for answer in found.group.answers]
        assert {version for answer in answers for version in answer.versions} == {stored.step}
    return [stored.step for stored in stored_evaluations(folder)]


@pytest.mark.parametrize("seed", range(10))
def test_answers_are_whole_before_their_line_however_often_the_controller_dies(seed, monkeypatch):
    finish = Ledger.finish_evaluation

    def finish_once_stored(ledger, result):
        assert len(list(read_evaluation(evaluation_path(ledger.folder, result["step"], result["set"])))) == 2
        finish(ledger, result)

    monkeypatch.setattr(Ledger, "finish_evaluation", finish_once_stored)
    faults = Faults(loss=0.05, repeat=0.2, longest_delay=2, worker_death=0.01, controller_crash=0.05)
    with simulation(seed, faults, "eval.every=1") as run:
        audit_accounts(run.run_to_the_end())
        assert run.seen["controller crash"] and steps_with_answers(run.folder) == [0, 1, 2, 3, 4]
        assert len(list(run.folder.path.glob("evaluations/*/*"))) == 5


def test_an_evaluation_stays_open_while_its_answers_wait_for_the_disk():
    with simulation(0, Faults()) as run:
        slow = run.storage._evaluated
        slow.step = lambda: None
        for _ in range(60):
            run.tick()
        assert len(slow.queued) == 2 and run.coordinator.evaluations.version == 0
        assert not stored_rows(run.folder.evals) and run.coordinator.versions.committed > 0
        del slow.step
        audit_accounts(run.run_to_the_end())


def test_a_run_does_not_finish_before_its_last_answers_are_stored_and_a_stop_loses_none():
    with simulation(0, Faults()) as run:
        while run.coordinator.evaluations.version != 4:
            run.tick()
        run.storage._evaluated.step = lambda: None
        for _ in range(60):
            run.tick()
        assert run.coordinator.training.done.final and not run.coordinator.ended
        run.coordinator.stop()
        run.tick()
        assert run.coordinator.state == "stopped"
        del run.storage._evaluated.step
        run.run_to_the_end()
        assert steps_with_answers(run.folder) == [0, 2, 4]


async def test_no_more_groups_are_taken_while_too_many_answers_wait_for_the_disk():
    with simulation(0, Faults()) as run:
        tokens = [0] * 100_000
        group = Group(answers=[Answer.of(tokens, tokens, tokens, 1.0)])
        evaluated = EvaluatedGroup(lease="e", row=0, discarded=None, group=group)
        run.storage.store_evaluated(7, "eval", 2, evaluated, lambda: None)
        room = asyncio.create_task(run.storage.room())
        await asyncio.sleep(0)
        assert not room.done()
        for _ in range(2):
            run.storage._evaluated.step()
        await room


def test_the_first_and_the_latest_evaluations_keep_their_answers():
    with simulation(0, Faults(), "train.steps=5", "eval.every=1", "keep.evaluations=2") as run:
        run.run_to_the_end()
        assert steps_with_answers(run.folder) == list(run.folder.numbered("evaluations")) == [0, 4, 5]
        assert len(stored_rows(run.folder.evals)) == 6


def test_a_file_whose_line_was_never_committed_is_not_shown():
    with simulation(0, Faults()) as run:
        run.run_to_the_end()
        shutil.copytree(run.folder.evaluation(2), run.folder.evaluation(3))
        assert steps_with_answers(run.folder) == [0, 2, 4]


def test_repair_sets_damaged_answers_aside_and_loses_no_step():
    with simulation(0, Faults()) as run:
        run.run_to_the_end().close()
        path = evaluation_path(run.folder, 2, "eval")
        path.write_bytes(path.read_bytes()[:-1])
        with capture_logs() as logs:
            prepare_resume(run.config)
        assert f"{path} is damaged" in logs[0]["event"]
        said = repair(run.folder)
        assert f"{path} is damaged" in said and "goes back" not in said
        assert steps_with_answers(run.folder) == [0, 4] and len(stored_rows(run.folder.evals)) == 3
        assert "is sound" in repair(run.folder)


def test_a_repair_that_goes_back_takes_the_later_answers_out():
    settings = "train.steps=6", "train.checkpoint_every=3", "keep.checkpoints.best=0"
    with simulation(0, Faults(), *settings) as run:
        run.run_to_the_end().close()
        shutil.rmtree(run.folder.checkpoint(6))
        run.folder.rollouts(4).unlink()
        assert "from step 6 to step 3" in repair(run.folder)
        assert steps_with_answers(run.folder) == list(run.folder.numbered("evaluations")) == [0, 2]
        audit_accounts(run.resume(*settings))
        assert steps_with_answers(run.folder) == [0, 2, 4, 6]


def test_a_users_own_files_among_the_evaluations_stay_where_they_are():
    settings = "train.steps=6", "train.checkpoint_every=3", "keep.checkpoints.best=0", "keep.evaluations=1"
    with simulation(0, Faults(), *settings) as run:
        own = [run.folder.evaluation(step) / "results.msgpack" for step in (2, 6, 100)]
        for path in own:
            path.parent.mkdir(parents=True)
            path.write_text("mine")
        run.run_to_the_end().close()
        shutil.rmtree(run.folder.checkpoint(6))
        run.folder.rollouts(4).unlink()
        assert "from step 6 to step 3" in repair(run.folder)
        assert {*run.folder.path.glob("evaluations/*/*")} == {*own, evaluation_path(run.folder, 0, "eval")}


def test_a_run_starts_beside_a_users_own_evaluations_but_not_another_runs(tmp_path):
    folder = RunFolder(tmp_path)
    folder.evaluation(0).mkdir(parents=True)
    (folder.evaluation(0) / "results.json").touch()
    folder.require_room_for_a_run()
    for taken in (evaluation_path(folder, 0, "a b"), folder.evaluation(1)):
        taken.touch()
        with pytest.raises(UserError, match="holds evaluations but no run"):
            folder.require_room_for_a_run()
        taken.unlink()


@pytest.mark.parametrize(("step", "damaged", "kept"), [(0, 4, [0]), (2, 4, [0, 2]), (4, 2, [0, 4])])
def test_a_branch_has_the_sound_answers_up_to_its_step(step, damaged, kept):
    with simulation(0, Faults()) as run, capture_logs() as logs:
        run.run_to_the_end().close()
        parent, run.folder = run.folder, RunFolder(run.folder.path.with_name("new"))
        evaluation_path(parent, damaged, "eval").write_bytes(b"")
        branch(parent, run.config.model_copy(update={"output": str(run.folder.path)}), step)
        assert steps_with_answers(run.folder) == kept
        assert any("the branch lacks" in entry["event"] for entry in logs) == (damaged <= step)
        assert "is sound" in repair(run.folder)
        audit_accounts(run.resume("train.steps=6"))
        assert steps_with_answers(run.folder) == [*kept, *range(step + 2, 7, 2)]


def test_a_run_that_kept_no_answers_is_sound_and_goes_on():
    with simulation(0, Faults()) as run:
        run.run_to_the_end().close()
        shutil.rmtree(run.folder.path / "evaluations")
        assert "is sound" in repair(run.folder)
        audit_accounts(run.resume("train.steps=6"))
        assert steps_with_answers(run.folder) == [6]
