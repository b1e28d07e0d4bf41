"""The files in examples/environments, trained as they are written, with the tiny model."""

import shutil
import signal

import pytest

from areal_bus.store.folder import RunFolder
from tests.environments.playing import EXAMPLES, config_for, processes_of
from tests.support.forking import fork_roles
from tests.support.processes import alive, until
from tests.support.runs import read_rows


@pytest.mark.parametrize(
    "name",
    [
        "reasoning_gym",
        pytest.param("openenv", marks=pytest.mark.openenv),
        pytest.param("verifiers", marks=pytest.mark.verifiers),
    ],
)
def test_an_example_trains(name, command, tmp_path, tiny_model, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples" / "environments")
    small = [f"model={tiny_model}", "train.steps=1", "train.batch_size=1", "rollout.group_size=2"]
    if name == "verifiers":  # it starts a program for each episode, and test_verifiers.py plays another split
        monkeypatch.setenv("HOME", str(tmp_path))
        small.append("data.eval=null")
    small.append("reward.processes=1")  # each would import reasoning-gym
    config = f"examples/environments/{name}.yaml"
    command("train", config, *small, "staleness.max=0", "keep.rollouts=all", prepare=(fork_roles,)).succeed()
    answers = read_rows(command("rollouts", f"runs/{name}").succeed())
    assert len(answers) == 2
    assert all(answer["reward"] is not None and answer["response_ids"] for answer in answers)
    if name != "verifiers":
        assert len(read_rows(RunFolder(tmp_path / "runs" / name).evals.read_text())) == 2


@pytest.mark.openenv
def test_the_environments_process_ends_with_a_generator_that_is_killed(run, tmp_path):
    workflow = config_for(tmp_path, f"OpenEnv('{EXAMPLES}/guessing_server.py:app')").rollout.workflow
    run.controller(f"rollout.workflow={workflow}", "data.train=workflow:tasks")
    generator = run.worker("generator")
    servers = until(
        lambda: [child for child in processes_of("openenv", generator.pid) if "uvicorn" in child.cmdline()]
    )
    generator.signal(signal.SIGKILL)
    until(lambda: not alive(servers))
