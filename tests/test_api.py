"""`areal_bus.train`, from a script and from inside an event loop, as in a notebook."""

import os
import signal
import subprocess
import sys

import pytest

import areal_bus
from areal_bus import RunFailed, UserError
from tests.support.rewards import vowels
from tests.support.runs import questions, write_rows
from tests.support.warm_python import warm_python

SCRIPT = """
import signal, sys
import areal_bus

def seven(response, **row):
    return 7.0

{guard}:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored, if a shell ran the tests with &
    sys.executable = {python!r}
    result = areal_bus.train({config!r}, sys.argv[1:], reward=seven)
    print(result.metrics[-1]["reward_mean"], result.model.name)
"""


@pytest.fixture
def python():
    with warm_python() as path:
        yield str(path)


def script(run, python, guard, *overrides):
    (file := run.home / "mine.py").write_text(
        SCRIPT.format(guard=guard, python=python, config=str(run.config))
    )
    pipes, as_in_a_notebook = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE), {"FORCE_COLOR": "1"}
    arguments = [sys.executable, file, *overrides]
    return subprocess.Popen(arguments, **pipes, text=True, env=os.environ | as_in_a_notebook)


def test_a_script_trains_with_its_own_reward_and_resumes_after_each_signal(run, python):
    guard, reached, stops = 'if __name__ == "__main__"', 0, []
    for number, exit_status in ((signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143)):
        with script(run, python, guard, "train.steps=9999", "train.checkpoint_every=9999") as process:
            run.wait_for_step(reached + 1)
            process.send_signal(number)
            process.communicate()
        assert process.returncode == exit_status
        status = run.status()
        stops.append(reached := status.version)
        assert status.state == "stopped" and list(run.folder.numbered("checkpoints")) == stops
    out, err = script(run, python, guard, f"train.steps={reached + 1}").communicate()
    assert out == "7.0 final\n" and f"resuming after step {reached}" in err and "\x1b" not in err
    assert f"\nstep {reached + 1}/" in err


def test_a_script_with_no_main_guard_is_told_so(run, python):
    _, err = script(run, python, "if True").communicate()
    assert "UserError" in err.splitlines()[-1] and '__name__ == "__main__"' in err.splitlines()[-1]


async def test_inside_an_event_loop_a_failed_run_raises_its_reason(run, python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    write_rows(run.data, questions(40, grading="raise"))
    settings = run.settings | {"output": run.folder.path, "reward": {"processes": 1}}
    with pytest.raises(RunFailed, match="this row cannot be graded"):
        areal_bus.train(settings, reward=vowels)


def test_mistakes_are_raised_before_anything_starts(run):
    def inner(response):
        return 0

    for reward in (inner, lambda response: 0, len, "math"):
        with pytest.raises(UserError, match="top level"):
            areal_bus.train(run.config, reward=reward)
    for overrides in ("train.steps=1", {"train.steps": 1}, [("train.steps", 1)], None):
        with pytest.raises(UserError, match="a list"):
            areal_bus.train(run.config, overrides)
    with pytest.raises(UserError, match="the config is None"):
        areal_bus.train(None)
    with pytest.raises(UserError, match="no such file"):
        areal_bus.train(areal_bus.load_config(run.config), ["data.train=absent.csv"])
    assert not run.folder.path.exists()
