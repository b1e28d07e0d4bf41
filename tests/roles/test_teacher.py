"""Runs that distil, with real processes and tiny models."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml

from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.controller.ledger import Ledger
from areal_bus.store.rollouts import read_rollouts
from tests.support.forking import fork_roles
from tests.support.models import SHAPE, edit_tensors, make_model, plain_logprobs, plain_model
from tests.support.processes import Call, until
from tests.support.runs import questions, succeed, write_rows
from tests.test_examples import EXAMPLES, ROOT, blocks, commands

PAGE = ROOT / "docs/distillation.md"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another architecture, with a padded embedding."""
    folder = tmp_path_factory.mktemp("teacher")
    return make_model(folder, "qwen2", seed=7, vocab_size=SHAPE["vocab_size"] + 16, num_hidden_layers=3)


def distilling(teacher):
    return f"teacher.model={teacher}", "algorithm.preset=distill", "dtype=float32"


def stored(run, first_step=1):
    files = [path for step, path in run.folder.numbered("rollouts").items() if step >= first_step]
    return [rollout for path in files for rollout in read_rollouts(path)]


@torch.no_grad()
def worst_gap(rollouts, teacher):
    gaps = []
    for group in (rollout.group for rollout in rollouts):
        for answer in filter(lambda answer: answer.trainable, group.answers):
            expected = plain_logprobs(plain_model(teacher), group.prompt_of(answer), answer.ids)
            gaps.append(abs(expected.numpy() - answer.arrays[TEACHER_LOGPROBS]).max())
    return max(gaps)


def never_finish_scoring():
    from areal_bus.engines.torch_engine import TorchEngine
    from areal_bus.system.threads import for_ever

    TorchEngine.score = lambda *_: for_ever()


def withhold_the_second_batch():
    from areal_bus.controller.coordinator import Coordinator

    on_trainer = Coordinator._on_trainer
    Coordinator._on_trainer = lambda self, sender, request: (
        None
        if type(request).__name__ == "NextBatch" and request.step == 2
        else on_trainer(self, sender, request)
    )


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_prompts_alone_get_the_teachers_own_logprobs_at_temperature_1(run, teacher, engine):
    del run.settings["reward"]["function"]
    run.config.write_text(yaml.safe_dump(run.settings))
    held_out = run.eval_set(questions(2, answer="1"))
    roles = run.start(*distilling(teacher), f"teacher.engine={engine}", "rollout.temperature=1.3", held_out)
    succeed([*roles.values(), run.worker("teacher")])
    assert [rollout.fate for rollout in stored(run)] == ["trained"] * 6
    assert worst_gap(stored(run), teacher) < 1e-3
    assert all(row["teacher_kl"] > 0 and row["reward_mean"] is None for row in run.metrics())
    assert [row["step"] for row in run.evals()] == [0, 3]


def test_a_teacher_is_killed_and_returns_and_no_group_is_lost(run, teacher):
    roles = run.start(*distilling(teacher), "bus.lease_s=3", run.eval_set(questions(2)))
    until(lambda: run.status().waiting_for == "a teacher to join")
    until(lambda: run.folder.evals.exists() and run.evals())  # which needs no teacher
    stuck = run.worker("teacher", prepare=(never_finish_scoring,))
    until(lambda: "to score on teacher" in run.status().waiting_for)
    assert [worker.pid for worker in run.status().workers if worker.role == "teacher"] == [stuck.pid]
    stuck.signal(signal.SIGKILL)
    succeed([*roles.values(), run.worker("teacher")])
    assert sorted((rollout.lease, rollout.fate) for rollout in stored(run)) == [
        (f"g{position}.0", "trained") for position in range(6)
    ]
    assert worst_gap(stored(run), teacher) < 1e-3


def test_a_teacher_with_other_files_than_the_controllers_is_refused(run, teacher, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "copy")
    run.controller(*distilling(copy))
    edit_tensors(copy, {"model.norm.weight": torch.full([SHAPE["hidden_size"]], 2.0)})
    assert "differ from the controller's" in run.worker("teacher").refuse()
    assert not [worker for worker in run.status().workers if worker.ready and worker.role == "teacher"]


def test_a_resume_may_add_a_teacher_while_groups_wait_but_not_change_it(run, teacher, tiny_model):
    controller = run.controller("train.steps=4", "dtype=float32", prepare=(withhold_the_second_batch,))
    workers = [run.worker(role) for role in ("generator", "reward", "trainer")]
    until(lambda: (status := run.status()).version == 1 and status.ready_groups == 6)
    assert "takes no teacher" in run.worker("teacher").refuse()
    for process in (controller, *workers):
        process.kill()
    assert "teacher" not in json.loads(run.folder.run_info.read_text())["code_fingerprints"]
    assert not {"teacher_fingerprint", "teacher_commit"} & json.loads(run.folder.run_info.read_text()).keys()
    with closing(Ledger(run.folder)) as ledger:
        assert ledger.history().ready

    roles = run.start("train.steps=4", *distilling(teacher))
    succeed([*roles.values(), run.worker("teacher")])
    assert "groups that wait are generated again" in roles["controller"].err
    assert [row["step"] for row in run.metrics()] == [1, 2, 3, 4]
    assert worst_gap([rollout for rollout in stored(run, 2) if rollout.fate == "trained"], teacher) < 1e-3
    refusal = Call("check", run.config, "train.steps=5", *distilling(tiny_model)).refuse()
    assert "holds a run with a different teacher" in refusal
    Call("branch", run.folder.path, branch := run.home / "branch", f"teacher.model={tiny_model}").succeed()
    Call("check", branch / "config.yaml", "train.steps=5").succeed()


def test_an_answer_with_an_id_that_the_teacher_lacks_costs_only_that_answer(run, tiny_model, tmp_path):
    student = make_model(tmp_path / "padded", vocab_size=SHAPE["vocab_size"] + 4)
    write_rows(run.data, questions(8))
    roles = run.start(f"model={student}", *distilling(tiny_model), "train.steps=2")
    succeed([*roles.values(), run.worker("teacher")])
    answers = [answer for rollout in stored(run) for answer in rollout.group.answers]
    assert {answer.trainable for answer in answers} == {True, False}
    for answer in answers:
        assert answer.trainable == (answer.ids.max() < SHAPE["vocab_size"]) == (answer.error is None)
    assert worst_gap(stored(run), tiny_model) < 1e-3


def test_the_page_trains_the_quickstart_and_distils_from_it(command, tmp_path, tiny_model, monkeypatch):
    config = (EXAMPLES / "distill/config.yaml").read_text()
    assert all(line in config for line in blocks(PAGE, "yaml")[0].splitlines())
    shutil.copytree(EXAMPLES / "distill", tmp_path / "examples/distill")
    (model := tmp_path / yaml.safe_load(config)["model"]).parent.mkdir()
    model.symlink_to(tiny_model)
    monkeypatch.chdir(tmp_path)
    shorter = "train.steps=2", "data.eval=null", "rollout.max_new_tokens=8", "bus.heartbeat_s=0.1"
    done = [
        (process := command(*arguments, *shorter, prepare=(fork_roles,)), process.succeed())[0]
        for arguments in commands(PAGE, "areal-bus")
    ]
    _, checked, distilled = done
    for words in ("teacher: torch engine on CPU", "teacher memory", "only reported"):
        assert words in checked.out
    assert "teacher KL" in distilled.err
    groups = list(read_rollouts(Path("runs/distill/rollouts/2.msgpack")))
    assert worst_gap(groups, tmp_path / "runs/quickstart/final") < 1e-3
