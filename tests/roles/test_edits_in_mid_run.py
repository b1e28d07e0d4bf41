"""A user's files change while `train` runs, and then a role dies."""

import os
import signal

from tests.support.forking import fork_roles
from tests.support.models import make_model, overwrite_a_little


def start(run, *overrides):
    arguments = "train", run.config, "train.steps=9999", "recovery.backoff_s=0.1", *overrides
    train = run.command(*arguments, prepare=(fork_roles,))
    run.wait_for_step(1)
    return train


def kill(run, role):
    (pid,) = (worker.pid for worker in run.status().workers if worker.role == role)
    os.kill(pid, signal.SIGKILL)


def test_an_edited_helper_has_no_effect_until_a_new_worker_stops_the_run(run):
    (run.home / "mine.py").write_text("import helper\ndef f(response): return helper.N + len(response) % 2")
    (run.home / "helper.py").write_text("N = 0")
    train = start(run, reward := f"reward.function={run.home}/mine.py:f")
    (run.home / "helper.py").write_text("N = 100")
    kill(run, "controller")
    run.wait_for_step(len(run.metrics()) + 8)
    kill(run, "reward")
    assert "your own code for this reward differs" in train.refuse()
    assert max(row["reward_mean"] for row in run.metrics()) <= 1
    steps = f"train.steps={len(run.metrics()) + 8}"
    resumed = run.command("train", run.config, reward, steps, prepare=(fork_roles,))
    resumed.succeed()
    assert "your own code has changed" in resumed.err and run.metrics()[-1]["reward_mean"] >= 100


def test_a_worker_that_starts_on_an_overwritten_model_stops_the_run(run):
    model = make_model(run.home / "model", intermediate_size=1024)
    train = start(run, f"model={model}")
    overwrite_a_little(model)
    run.wait_for_step(len(run.metrics()) + 2)
    kill(run, "generator")
    assert "have changed since the run began" in train.refuse()
    resumed = run.command("train", run.config, f"model={model}", "train.steps=9999")
    assert "a different model" in resumed.refuse()
