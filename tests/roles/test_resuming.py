"""Stopping a run, and going on with it under the same or other settings."""

import json
import signal
import sqlite3
from collections import Counter
from contextlib import closing

from tests.support.models import make_model
from tests.support.processes import Call
from tests.support.runs import questions, read_rows, succeed, write_rows


def test_a_stopped_run_resumes_and_trains_each_task_once(run):
    write_rows(run.data, questions(2000))
    roles = run.start("train.steps=500", "train.checkpoint_every=9999")
    run.wait_for_step(3)
    live = json.loads(Call("status", run.folder.info().address, "--json").succeed())
    assert {worker["role"]: worker["pid"] for worker in live["workers"]} == {
        name: role.pid for name, role in roles.items()
    }
    assert "stopped" in Call("stop", run.folder.path).succeed()
    succeed(roles.values())
    reached = run.status().version
    assert list(run.folder.numbered("checkpoints")) == [reached] and not run.folder.final.exists()
    assert "different seed" in Call("train", run.config, "seed=5", "train.steps=500").refuse()
    run.finish(f"train.steps={reached + 5}")
    assert [row["step"] for row in run.metrics()] == list(range(1, reached + 6))
    assert max(row["staleness_max"] for row in run.metrics()) <= 2
    assert Counter(row["row"] for row in run.rollouts() if row["step"]).most_common(1)[0][1] == 4
    assert run.worst_logprob_gap() < 1e-3
    assert read_rows(Call("rollouts", run.folder.path).succeed()) == run.rollouts()


def test_a_resume_names_what_changed_and_refuses_what_would_corrupt_it(run, tmp_path):
    run.finish("train.steps=1")
    assert "train.lr changes from 0.001 to 0.5" in Call("check", run.config, "train.lr=0.5").succeed()
    other_model = make_model(tmp_path / "other", seed=1)
    other_data = write_rows(tmp_path / "other.jsonl", questions(3))
    assert "a different model" in Call("train", run.config, f"model={other_model}").refuse()
    assert "a different data.train" in Call("train", run.config, f"data.train={other_data}").refuse()


def test_workers_do_not_outlive_a_change_to_their_settings(run):
    roles = run.start("train.steps=500")
    run.wait_for_step(1)
    roles.pop("controller").kill()
    run.controller("train.steps=600", "rollout.temperature=0.3")
    for worker in roles.values():
        assert worker.wait() == 1 and "a change to rollout.temperature." in worker.err


def test_an_evaluation_left_out_of_one_resume_does_not_return_for_pruned_weights(run, tmp_path):
    gate, pruning = tmp_path / "gate", "keep.weights=1"
    held = run.eval_set(questions(1, gate=str(gate)))
    roles = run.start(held, pruning, "reward={processes: 2, timeout_s: 200}", "train.steps=9")
    run.wait_for_step(2)
    roles["controller"].signal(signal.SIGTERM)
    succeed(roles.values())
    leftover = run.folder.path / "weights" / ".1.killed.partial"
    leftover.mkdir()
    run.finish(pruning, "train.steps=8")
    assert not leftover.exists()
    gate.touch()
    run.finish(held, pruning, "train.steps=9")
    assert [row["step"] for row in run.evals()] == [9]


def test_accuracy_is_compared_only_on_the_same_tasks(run):
    run.finish(run.eval_set(questions(2)), "train.steps=1")
    other = run.eval_set(questions(3))
    run.finish(other, "train.steps=2")
    result = Call("train", run.config, other, "train.steps=2").succeed()
    assert "after 2 steps, on 3 held-out tasks" in result and "before" not in result


def test_every_stored_format_from_a_later_release_is_refused(run, command):
    run.finish("train.steps=1")

    def bump(path):
        path.write_bytes(
            path.read_bytes().replace(b'format": 2', b'format": 3').replace(b"format\2", b"format\3")
        )

    bump(run.folder.rollouts(1))
    assert "has format 3" in Call("rollouts", run.folder.path).refuse()
    controller = run.controller()
    bump(run.folder.checkpoint(1) / "checkpoint.json")
    assert "has format 3" in run.worker("trainer").refuse()
    controller.kill()
    with closing(sqlite3.connect(run.folder.ledger)) as ledger:
        ledger.execute("PRAGMA user_version = 3")
    refusal = f"{run.folder.ledger} has format 3"
    assert refusal in command("run", "--role", "controller", "--config", run.config).refuse()
    assert refusal in Call("repair", run.folder.path).refuse()
    bump(run.folder.run_info)
    for name in ("status", "repair"):
        assert "run.json has format 3" in Call(name, run.folder.path).refuse()
