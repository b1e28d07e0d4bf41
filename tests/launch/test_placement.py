"""Sharing one machine's cores and GPUs between the roles."""

import pytest

from areal_bus import load_config
from areal_bus.events import Status, WorkerStatus
from areal_bus.launch.gpu_sharing import may_allocate
from areal_bus.launch.placement import describe_placements, place_roles


@pytest.fixture(autouse=True)
def no_thread_count_is_given(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


def placed(gpus, cores=8, *overrides):
    config = load_config("quickstart", overrides)
    return [(role, list(devices), threads) for role, devices, threads, _ in place_roles(config, gpus, cores)]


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
