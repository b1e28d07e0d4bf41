import os

import pytest

from areal_bus import UserError, load_config
from areal_bus.events import Status, WorkerStatus
from areal_bus.launch.gpu_sharing import may_allocate
from areal_bus.launch.placement import describe_placements, place_roles
from areal_bus.system.devices import select_gpus
from tests.support.processes import until


@pytest.fixture(autouse=True)
def no_thread_count_is_given(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


def placed(gpus, cores=8, *overrides):
    config = load_config("quickstart", overrides)
    return [(role, list(devices), threads) for role, devices, threads, _ in place_roles(config, gpus, cores)]


def pretend_to_have_gpus(*names):
    from areal_bus.launch import role

    role.visible_gpus = lambda: list(names)


def test_gpus_count_within_those_that_are_visible():
    granted = ["4", "5", "6", "7"]
    assert select_gpus("0-3", granted) == granted
    assert select_gpus("3,0-1", granted) == ["7", "4", "5"]
    assert select_gpus("none", granted) == []
    for wanted in ("2-4", "3-1", "0,0", "a", ""):
        with pytest.raises(UserError, match="--gpus"):
            select_gpus(wanted, granted)


def test_train_splits_cores_and_gpus_between_the_roles():
    assert placed([], 2) == [("trainer", [], 2), ("generator", [], 1), ("reward", [], 1)]
    assert [devices for _, devices, _ in placed(["0", "1", "2"])] == [["2"], ["0"], ["1"], []]
    assert [devices for _, devices, _ in placed(["3"])] == [["3"], ["3"], []]
    assert [devices for _, devices, _ in placed(list("0123"), 8, "train.ranks=2")] == [
        ["2"],
        ["3"],
        ["0"],
        ["1"],
        [],
    ]
    config = load_config("quickstart")
    assert (
        "the memory that the trainer leaves" in describe_placements(config, place_roles(config, ["3"], 8))[0]
    )


def test_a_generator_waits_only_for_a_trainer_that_may_still_want_its_gpu():
    def status(*trainers):
        known = {"name": "t", "role": "trainer", "pid": 1, "version": 0, "host": "here"}
        return Status.model_construct(
            ranks=1, workers=[WorkerStatus(**known, device=device, ready=ready) for device, ready in trainers]
        )

    assert not may_allocate(status(), "here", "cuda:0")
    assert not may_allocate(status(("cuda:0", False)), "here", "cuda:0")
    assert may_allocate(status(("cuda:0", True)), "here", "cuda:0")
    assert may_allocate(status(("cuda:1", False)), "here", "cuda:0")
    assert not may_allocate(status(("cuda:1", False)), "here", "cuda:0,1")
    assert may_allocate(status(("cuda:0", False)), "elsewhere", "cuda:0")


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
