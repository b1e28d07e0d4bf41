"""Each worker gets the GPUs that it was given."""

import os

import pytest

from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.store.rollouts import read_rollouts
from tests.support.models import make_model, plain_logprobs, plain_model
from tests.support.processes import until


@pytest.fixture(autouse=True)
def no_thread_count_is_given(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


def pretend_to_have_gpus(*names):
    from areal_bus.cli import run

    run.visible_gpus = lambda: list(names)


def test_a_generator_without_the_gpus_it_was_given_says_so(run, command):
    run.controller()
    assert "--gpus 0-3: no GPU is visible" in command("run", "--role", "generator", "--gpus", "0-3").refuse()


@pytest.mark.parametrize(
    ("role", "gpus", "setting", "expected"),
    [
        ("generator", "0-3", "seed=0", ["2", "3", "4", "5"]),
        pytest.param(
            "generator", "0-3", "generator.tensor_parallel=2", ["2,3", "4,5"], marks=pytest.mark.vllm
        ),
        ("trainer", "4-5", "train.ranks=4", ["6", "7"]),
    ],
)
def test_each_engine_and_rank_gets_its_own_share_of_the_granted_gpus(
    run, command, role, gpus, setting, expected
):
    run.controller(setting)
    parent = command("run", "--role", role, "--gpus", gpus, prepare=(pretend_to_have_gpus, *"234567"))
    until(lambda: len(run.status().workers) == 1 + len(expected))
    children = {child.pid: child for child in parent.descendants()}
    joined = [children[worker.pid] for worker in run.status().workers[1:]]
    assert sorted(child.environ()["CUDA_VISIBLE_DEVICES"] for child in joined) == expected


def test_gpus_that_do_not_fit_the_config_are_refused(run, command):
    run.controller("generator.tensor_parallel=2")
    for role, words in (("generator", "does not divide the 3 GPUs"), ("trainer", "train.ranks is 1")):
        assert (
            words
            in command(
                "run", "--role", role, "--gpus", "0-2", prepare=(pretend_to_have_gpus, *"012")
            ).refuse()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_generator_and_trainer_share_one_gpu(run, command, engine):
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    train = command("train", run.config, f"generator.engine={engine}", "staleness.max=0", environment=one_gpu)
    train.succeed()
    assert "the memory that the trainer leaves" in train.err
    assert all(row["logprob_gap"] < 0.05 for row in run.metrics())


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_teacher_shares_that_gpu_too_and_the_trainer_reproduces_top_p(run, command, engine, tmp_path):
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    teacher = make_model(tmp_path / "teacher", "qwen2", seed=7)
    settings = f"teacher.model={teacher}", "algorithm.preset=distill", "rollout.top_p=0.7", "staleness.max=0"
    engines = f"generator.engine={engine}", f"teacher.engine={engine}"
    command("train", run.config, *settings, *engines, environment=one_gpu).succeed()
    assert [row["logprob_gap"] < 0.05 for row in run.metrics()] == [True] * 3
    for group in (rollout.group for rollout in read_rollouts(run.folder.numbered("rollouts")[3])):
        for answer in group.answers:
            expected = plain_logprobs(plain_model(teacher), group.prompt_of(answer), answer.ids).tolist()
            assert answer.arrays[TEACHER_LOGPROBS].tolist() == pytest.approx(expected, abs=0.15)
