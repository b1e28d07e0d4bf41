"""`areal-bus train`, which starts its own processes."""

import os
import pty
import re
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from areal_bus.cli import run as run_command
from tests.support.forking import fork_roles
from tests.support.processes import Call, alive, until
from tests.support.runs import questions


def test_train_says_what_it_chose_shows_progress_and_never_overwrites_its_result(run, command):
    arguments = "train", run.config, run.eval_set(questions(4))
    train = command(*arguments, prepare=(fork_roles,))
    result = train.succeed()
    assert re.search(r"held: accuracy 0\.\d+ .*before, 0\.\d+ .*after 3 steps", result)
    assert str(run.folder.final) in result
    assert "generator: torch engine on CPU" in train.err and "\x1b" not in train.err
    assert re.findall(r"step (\d)/3  reward \S+  \d+ tokens/s  lag \d  \S+ left", train.err) == [
        "1",
        "2",
        "3",
    ]
    written = run.folder.final.stat().st_mtime_ns
    again = Call(*arguments)
    assert again.succeed() == result and "is finished" in again.err
    assert run.folder.final.stat().st_mtime_ns == written


def test_ctrl_c_on_a_terminal_checkpoints_and_leaves_no_process(run):
    screen, terminal = pty.openpty()
    settings = "train.steps=9999", "train.checkpoint_every=9999"
    arguments = [sys.executable, "-m", "areal_bus", "train", run.config, *settings]
    with subprocess.Popen(
        arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"}, process_group=0
    ) as train:
        os.close(terminal)
        try:
            shown = b""
            while b"tokens/s" not in shown:
                shown += os.read(screen, 4096)
            family = psutil.Process(train.pid).children(recursive=True)
            os.killpg(train.pid, signal.SIGINT)
            while b"Stopped at step" not in shown:
                shown += os.read(screen, 4096)
            assert train.wait(60) == 130
        finally:
            train.kill()
            os.close(screen)
    assert b"waiting for" in shown and b"Traceback" not in shown
    assert len(family) == 6 and not alive(family)  # four roles, a grader and its keeper
    status = run.status()
    assert status.state == "stopped" and list(run.folder.numbered("checkpoints")) == [status.version]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_start_up_leaves_no_process(run, command, number):
    train = command("train", run.config, "train.steps=9999")
    family = until(lambda: len(found := train.descendants()) == 6 and found)
    train.signal(number)
    assert train.wait() == (130 if number == signal.SIGINT else -number)
    until(lambda: not alive(family), timeout_s=10)
    assert run.status().state == ("stopped" if number == signal.SIGINT else "crashed")


def test_a_workers_own_error_is_what_train_reports(run, command, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(response, **row): return 0\n")
    assert (
        'no function "rewad"'
        in command("train", run.config, "reward.function=mine.py:rewad", prepare=(fork_roles,)).refuse()
    )


def test_gsm8k_trains_as_it_is(run, shared_data):
    run.finish(f"data.train={shared_data}/gsm8k/train.jsonl", "reward.function=math")
    assert [(row["samples"], row["grading_errors"]) for row in run.metrics()] == [(8, 0)] * 3


def test_with_no_restarts_a_killed_trainer_fails_the_run_without_waiting_for_its_lease(run, command):
    train = command(
        "train",
        run.config,
        "train.steps=9999",
        "bus.lease_s=9999",
        "recovery.max_restarts=0",
        prepare=(fork_roles,),
    )
    run.wait_for_step(1)
    os.kill(next(worker.pid for worker in run.status().workers if worker.role == "trainer"), signal.SIGKILL)
    assert train.wait() == 1 and "trainer-0 was killed by SIGKILL" in train.err


@pytest.mark.parametrize(
    ("role", "given", "expected"),
    [
        ("trainer", {}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("trainer", {"PYTORCH_CUDA_ALLOC_CONF": ""}, {}),
        ("trainer", {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, {}),
        ("generator", {}, {}),
    ],
)
async def test_a_gpu_trainer_gets_expandable_segments_unless_the_user_chose(role, given, expected):
    with (
        mock.patch.dict(os.environ, given, clear=True),
        mock.patch.object(run_command, "read_key", lambda: 1 / 0),
    ):
        with pytest.raises(ZeroDivisionError):
            await run_command._work(role, ["0"], None, None)
        assert {name: value for name, value in os.environ.items() if "ALLOC" in name} == given | expected


def test_a_run_that_can_learn_nothing_says_so_with_the_settings_to_change(run, command):
    hopeless = "rollout.max_new_tokens=1", "reward.truncated=wrong", "train.steps=1"
    train = command("train", run.config, *hopeless, prepare=(fork_roles,))
    train.succeed()
    assert re.search(r"warning: every answer .* cut off .* rollout.max_new_tokens, which is 1\.", train.err)
    assert re.search(r"warning: every reward was equal .* reward.function", train.err)
    assert len(run.status().warnings) == 2
