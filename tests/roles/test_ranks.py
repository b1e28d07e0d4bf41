"""The trainer's ranks find each other through the controller."""

from tests.support.forking import fork_roles
from tests.support.processes import until
from tests.support.runs import WORKERS, succeed


def test_ranks_meet_through_the_controller_and_a_run_of_two_resumes_on_one(run, command):
    roles = run.start("train.ranks=2", "train.steps=500")
    until(lambda: "1 of 2 have joined" in run.status().waiting_for)
    assert "trainer ranks: 1 of 2" in command("status", run.folder.path).succeed()
    roles["second"] = run.worker("trainer")
    run.wait_for_step(2)
    assert "all 2 of train.ranks have joined" in run.worker("trainer").refuse()
    command("stop", run.folder.path).succeed()
    succeed(roles.values())
    reached = run.status().version
    succeed([run.controller(f"train.steps={reached + 1}"), *map(run.worker, WORKERS)])
    assert len(run.metrics()) == reached + 1 and not list(run.folder.path.glob("staging/*/*"))


def test_ranks_that_can_never_meet_fail_rather_than_start_over(run):
    run.controller("train.ranks=2")
    ranks = run.worker(
        "trainer", "--workers", 2, environment={"GLOO_SOCKET_IFNAME": "absent0"}, prepare=(fork_roles,)
    )
    assert ranks.wait() == 1 and "absent0" in ranks.err
