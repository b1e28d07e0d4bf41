"""`cluster.rebalance` with real processes, and which of them a split gives each node."""

import asyncio
import json
import os
from functools import partial
from types import SimpleNamespace

import pytest

from areal_bus import load_config
from areal_bus.cli.fewest_ranks import fewest_that_fit
from areal_bus.events import Split
from areal_bus.launch.cluster import plan_cluster
from areal_bus.launch.gpu_sharing import may_borrow
from areal_bus.launch.movable import DeviceSupervisor, jobs
from areal_bus.launch.placement import MovableDevices, local_plan, place_roles, set_aside_movable
from areal_bus.store.folder import RunFolder
from areal_bus.system.devices import BORROWS_A_DEVICE
from areal_bus.system.threads import race
from tests.launch import test_launchers as launchers
from tests.support.audit import audit
from tests.support.pacing import Pace, slow_down
from tests.support.processes import Call, until
from tests.support.runs import questions, write_rows

python, slurm, slurm_cluster = launchers.python, launchers.slurm, launchers.slurm_cluster
ON = "cluster.rebalance=true"
GPUS = [str(number) for number in range(8)]


def config_with(*overrides):
    return load_config("quickstart", [ON, *overrides])


def test_a_split_gives_each_gpu_one_role_and_a_borrower_beside_the_ranks():
    def placed(movable, ranks):
        found = jobs(movable, config_with("generator.tensor_parallel=2"), ranks)
        return {job.name: "".join(job.placement.gpus) for job in found}

    alone = MovableDevices(0, 6, GPUS[:6], 1)
    ranks = {"trainer-0": "0", "trainer-1": "1", "borrower-0": "01"}
    assert placed(alone, 2) == ranks | {"generator-0": "45", "generator-1": "23"}
    assert placed(alone, 1) == {"trainer-0": "0", "generator-0": "45", "generator-1": "23"}
    second = MovableDevices(4, 4, GPUS[:4], 1)
    assert placed(second, 2) == {"generator-0": "23", "generator-1": "01"}
    assert placed(second, 6) == ranks | {"generator-0": "23"}


@pytest.mark.parametrize(
    "setting", ["generator.swap=drain", "experts.replay_routing=true", "algorithm.preset=sft"]
)
def test_nothing_is_lent_where_a_borrower_would_stay_idle_or_lose_routes(setting):
    config = load_config("quickstart", [ON, setting])
    assert [job.name for job in jobs(MovableDevices(0, 2, [], 1), config, 1)] == ["trainer-0", "generator-0"]


def test_a_supervisor_follows_the_split_after_a_pause_longer_than_the_controllers_timeout():
    """As after Ctrl-Z, which does not suspend its workers."""
    first, second = (
        Split(number=number, ranks=number + 1, is_running=True, is_about_to_change=False) for number in (0, 1)
    )
    replies, started = [first, None, second], []

    async def follow():
        ending = asyncio.Event()

        class Node(DeviceSupervisor):
            async def _ask(self, failure=None):
                return replies.pop(0) if replies else second

            async def _run(self, job, before, retired):
                started.append(job.name)
                if job.name == "trainer-1":
                    ending.set()
                await race(retired.wait(), ending.wait())

        config = config_with("bus.heartbeat_s=0.01", "bus.controller_timeout_s=0.001")
        supervisor = SimpleNamespace(until_ending=ending.wait)
        await asyncio.wait_for(Node(MovableDevices(0, 3, [], 1), config, supervisor, None, None).run(), 30)

    asyncio.run(follow())
    assert "trainer-1" in started


def test_train_moves_every_gpu_but_a_teachers_and_says_when_it_can_move_none(tiny_model):
    config = config_with("train.ranks=2", "algorithm.preset=distill", f"teacher.model={tiny_model}")
    fixed, movable = set_aside_movable(config, place_roles(config, GPUS, 16), GPUS, 16)
    assert {placement.role: placement.gpus for placement in fixed} == {"reward": [], "teacher": ["5"]}
    assert "".join(movable.gpus) == "7643210"
    assert (
        "cluster.rebalance has no effect" in local_plan(config_with("generator.engine=torch"), ["0"])[1][-1]
    )


def test_a_launch_numbers_the_movable_gpus_across_its_nodes(tiny_model):
    teacher = "algorithm.preset=distill", f"teacher.model={tiny_model}"
    plan = plan_cluster(config_with("cluster.nodes=3", "cluster.gpus_per_node=4", "train.ranks=2", *teacher))
    assert [entry for entry in plan.node_roles if entry.role != "reward"] == [
        ("trainer", 0, 3, range(1, 4), 0),
        ("generator", 1, 4, range(4), 3),
        ("generator", 2, 4, range(4), 7),
        ("teacher", 0, 1, range(1), None),
    ]
    assert "devices that train or generate: 4 on each of nodes 1-2, GPUs 0-3" in plan.describe()


def test_the_trainer_is_not_shrunk_below_what_the_model_fits_in():
    assert fewest_that_fit(8, lambda ranks: ranks >= 3) == 3
    assert fewest_that_fit(8, lambda ranks: False) == 8
    assert fewest_that_fit(8, lambda ranks: True) == 1


def test_a_borrower_takes_memory_only_after_the_rank_on_each_of_its_gpus():
    ranks = [
        SimpleNamespace(role="trainer", host="a", device=f"cuda:{gpu}", ready=gpu != 2) for gpu in range(3)
    ]
    allowed = [
        may_borrow(SimpleNamespace(workers=ranks), "a", f"cuda:{gpus}") for gpus in ("0,1", "1,2", "3")
    ]
    assert allowed == [True, False, False]


def test_movable_is_refused_where_it_means_nothing():
    assert "--movable goes with" in Call("run", "--role", "reward", "--restart", "--movable", 0).refuse()


def hurry(pace):
    """A run of seconds cannot repay a real start, so changes count as nearly free."""
    from areal_bus.controller import rebalancing
    from areal_bus.schedule.rebalancing import Rebalancer

    start_over = Rebalancer.start_over
    Rebalancer.start_over = lambda self, ranks, change_s=None: start_over(self, ranks)
    rebalancing.first_guess_s = lambda *_: 0.3
    slow_down(pace)


def starve_the_second_borrower(pace):
    from areal_bus.engines import torch_engine
    from areal_bus.launch import movable
    from areal_bus.learning.learner import Learner

    create, run_a_borrower = torch_engine.create, movable.DeviceSupervisor._run_a_borrower

    def create_unless_starved(*arguments):
        if os.environ.get(BORROWS_A_DEVICE) and os.environ["OMP_NUM_THREADS"] == "2":
            raise MemoryError("no room for the weights")
        return create(*arguments)

    def marked(self, job, retired):
        placement = job.placement._replace(threads=1 + job.devices.start)
        return run_a_borrower(self, job._replace(placement=placement), retired)

    def step_once_the_others_have_started(self, *arguments):
        """Or on a busy machine, the next change or the run's end could come first."""
        for name, text, count in awaited[self.ranks.count]:
            until(partial(has_logged, name, text, count))
        return step(self, *arguments)

    def has_logged(name, text, count):
        log = RunFolder(pace.until.parent).logs / f"{name}.log"
        return log.exists() and log.read_text().count(text) >= count

    awaited = {
        2: [("borrower-0", "engine loaded", 1), ("borrower-1", "no room", 1)],
        1: [("borrower-0", "engine loaded", 2), ("generator-1", "engine loaded", 1)],
    }
    step, Learner.step = Learner.step, step_once_the_others_have_started
    torch_engine.create, movable.DeviceSupervisor._run_a_borrower = create_unless_starved, marked
    hurry(pace)


def test_as_answers_grow_a_rank_becomes_a_generator_and_status_says_why(run, command):
    settings = ON, "train.ranks=2", "train.steps=20", "staleness.max=1", "rollout.max_new_tokens=48"
    write_rows(run.data, questions(100))
    pace = Pace(step_s=0.1, cached_token_s=2e-3, first_length=6, growth=1, until=run.folder.splits)
    training = command("train", run.config, *settings, prepare=(starve_the_second_borrower, pace))
    training.succeed()
    assert audit(run) == {"trained": 40}
    shown = json.loads(Call("status", run.folder.path, "--json").succeed())
    change = shown["split"]["changes"][0]
    assert [change[key] for key in ("old_ranks", "ranks", "old_generators", "generators")] == [2, 1, 1, 2]
    assert change["has_trained"] and change["lost_s"] > 0
    line = f"after step {change['step']}: ranks 2 -> 1, generators 1 -> 2, because the trainer waited"
    log = (run.folder.logs / "controller.log").read_text()
    assert all(line in text for text in (Call("status", run.folder.path).succeed(), training.err, log))
    assert "engine loaded" in (run.folder.logs / "generator-1.log").read_text()
    assert (run.folder.logs / "borrower-0.log").read_text().count("engine loaded") >= 2
    assert "borrower-1 could not run beside the trainer" in training.err and "no room" in training.err
    assert "Starting it again" not in training.err and "replayed" not in launchers.logs(run)


def with_a_slow_trainer():
    hurry(Pace(step_s=0.8, cached_token_s=0))


GROWING = ON, "generator.workers=2", "train.steps=9999", "staleness.max=1"


def ranks_after_a_change(status):
    split = status["split"] if status else None
    if split and split["changes"] and split["changes"][0]["has_trained"]:
        return sorted(worker["host"] for worker in status["workers"] if worker["role"] == "trainer")
    return None


@launchers.needs_slurm
@pytest.mark.parametrize("python", [with_a_slow_trainer], indirect=True)
def test_under_slurm_the_trainer_grows_onto_a_second_node(run, slurm, python):
    def status():
        shown = slurm.run(python, "-m", "areal_bus", "status", run.folder.path, "--json").stdout
        return json.loads(shown or "null")

    launchers.site(run, python, nodes=3, sbatch={"partition": "work"})
    job = slurm.run(*launchers.launch(python), "slurm", run.config, *GROWING).stdout.strip()
    until(lambda: run.folder.splits.exists() and '"has_trained": true' in run.folder.splits.read_text())
    assert ranks_after_a_change(status()) == ["n1", "n2"]
    slurm.run(python, "-m", "areal_bus", "stop", run.folder.path)
    assert slurm.await_state(job, "COMPLETED", "FAILED") == "COMPLETED", launchers.logs(run)
    assert "Starting it again" not in launchers.logs(run)
