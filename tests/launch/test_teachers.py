"""Where teachers run."""

import itertools
from types import SimpleNamespace

import pytest

from areal_bus import UserError, load_config
from areal_bus.events import WorkerStatus
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.gpu_sharing import may_allocate
from areal_bus.launch.placement import local_plan, place_roles
from areal_bus.launch.slurm import SlurmJob
from areal_bus.launch.tmux import TmuxSession
from areal_bus.schedule.bottleneck import verdict


def distilling(*overrides):
    return load_config("quickstart", ["teacher.model=org/large", "algorithm.preset=distill", *overrides])


def here(gpus, *overrides):
    placements = place_roles(distilling(*overrides), list(gpus), 8)
    return [f"{role} {''.join(own)}" for role, own, _, _ in placements if role != "reward"]


def on_a_cluster(nodes, gpus, *overrides):
    return plan_cluster(distilling(f"cluster={{nodes: {nodes}, gpus_per_node: {gpus}}}", *overrides))


def test_train_gives_a_teacher_gpus_of_its_own_if_a_generator_keeps_one(monkeypatch):
    monkeypatch.setattr("areal_bus.engines.load._has_vllm", lambda: True)
    assert here("", "teacher.workers=2") == ["trainer ", "generator ", "teacher ", "teacher "]
    assert here("0") == ["trainer 0", "generator 0", "teacher 0"]
    assert here("01") == ["trainer 1", "generator 0", "teacher 1"]
    assert here("0123") == ["trainer 3", "generator 0", "generator 1", "teacher 2"]
    assert here("0123", "teacher.tensor_parallel=2") == ["trainer 3", "generator 0", "teacher 12"]
    with pytest.raises(UserError, match="ask for 3 GPUs"):
        here("01", "teacher.workers=3")


def test_on_a_cluster_every_role_is_placed_and_only_one_or_two_gpus_are_shared():
    placed = 0
    for nodes, gpus, workers, size in itertools.product((1, 2, 3), (0, 1, 2, 4, 8), (1, 2), (1, 2, 4)):
        try:
            plan = on_a_cluster(nodes, gpus, f"teacher.workers={workers}", f"teacher.tensor_parallel={size}")
        except UserError as error:
            assert "Add GPUs" in str(error) and (gpus < 2 * size or nodes * gpus < workers * size + 2)
            continue
        placed += 1
        teachers = [entry for entry in plan.node_roles if entry.role == "teacher"]
        assert {entry.role for entry in plan.node_roles} == {"trainer", "generator", "reward", "teacher"}
        assert sum(entry.processes for entry in teachers) == workers
        assert all(len(entry.gpus) == (entry.processes * size if gpus else 0) for entry in teachers)
        assert all(entry.node < nodes and set(entry.gpus) <= set(range(gpus)) for entry in plan.node_roles)
        assert plan.shares_a_gpu == (nodes * gpus in (1, 2))
    assert placed > 40


def test_both_launchers_start_and_restart_the_teacher():
    plan = on_a_cluster(1, 8, "teacher.tensor_parallel=2")
    assert "--role teacher --gpus 2-3 --restart" in TmuxSession(plan).preview()
    assert "--role teacher --gpus 0-1 --restart" in SlurmJob(plan).preview()
    shared = SlurmJob(on_a_cluster(1, 2)).preview()
    assert shared.count("--gres=gpu:2 --overlap") == 3
    assert "--role teacher --gpus 0 " in shared and "--role generator --gpus 1 " in shared


def test_a_generator_takes_a_shared_gpus_memory_after_the_teacher():
    def may_start(*teachers):
        workers = [
            WorkerStatus(name=role, role=role, host="a", pid=1, version=None, device=device, ready=ready)
            for role, device, ready in (("trainer", "cuda:0", True), *(("teacher", *own) for own in teachers))
        ]
        return may_allocate(SimpleNamespace(workers=workers, ranks=1), "a", "cuda:0", after_teachers=True)

    assert not may_start() and not may_start(("cuda:0,1", False))
    assert may_start(("cuda:0,1", True)) and may_start(("cuda:1", False))


@pytest.mark.parametrize(
    ("generator", "scoring", "bottleneck"),
    [
        ({"generating": 0.4, "awaiting_teacher": 0.3}, 1.0, "teacher"),
        ({"generating": 0.2, "awaiting_teacher": 0.7}, 0.6, "teacher"),
        ({"generating": 1.0}, 0.3, "generator"),
    ],
)
def test_the_verdict_names_a_teacher_that_holds_the_run_up(generator, scoring, bottleneck):
    shares = {
        "generator": generator,
        "reward": {},
        "trainer": {"training": 0.3},
        "teacher": {"scoring": scoring},
    }
    shares = {role: spent | {"idle": 1 - sum(spent.values())} for role, spent in shares.items()}
    found = verdict(shares, distilling())
    assert found.bottleneck == bottleneck and ("teacher.workers" in found.advice) == (bottleneck == "teacher")


def test_a_generator_keeps_off_the_teachers_gpus_while_another_is_free():
    placements = place_roles(distilling("teacher.workers=2"), list("012"), 8)
    found = [(placement.role, *placement.gpus) for placement in placements if placement.gpus]
    assert found == [("trainer", "2"), ("generator", "0"), ("teacher", "1"), ("teacher", "2")]


@pytest.mark.parametrize("setting", ["tensor_parallel=2", "gpu_memory=0.3", "vllm.enforce_eager=true"])
def test_a_setting_that_the_teachers_engine_does_not_read_is_named(setting):
    assert not [note for note in local_plan(distilling(), [])[1] if "warning" in note]
    assert local_plan(distilling(f"teacher.{setting}"), [])[1][-1].startswith(
        f"warning: teacher.{setting[:4]}"
    )
