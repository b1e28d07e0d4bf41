"""The options for speed, in whole runs."""

from tests.support.processes import until
from tests.support.runs import WORKERS, read_rows, succeed


def test_a_generator_that_drains_interrupts_no_answer(run):
    run.finish("generator={swap: drain, max_concurrent: 12}", "rollout.max_new_tokens=150", "train.steps=8")
    assert not any(row["interrupted"] for row in run.metrics()) and run.worst_logprob_gap() < 1e-3
    assert max(max(row["versions"]) for row in run.rollouts()) >= 5


def test_generators_hear_when_the_trainer_waits(run, command):
    controller = run.controller()
    tap = command("tap", run.folder.path, "--json", "--quiet")  # without resent reports
    until(lambda: tap.out)
    succeed([controller, tap, *(run.worker(role) for role in WORKERS)])
    waits = None
    for event in read_rows(tap.out):
        waits = event["waits"] if event["event"] == "TrainerWaits" else waits
        assert waits is not True or event["event"] != "StepDone"
    assert waits is True
