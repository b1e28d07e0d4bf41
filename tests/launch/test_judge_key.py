"""The judge's key reaches a reward worker on another host, and is written nowhere."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.launch.test_launchers import LAUNCH, logs
from tests.support.daemons import Ssh, processes_of
from tests.support.processes import until
from tests.support.warm_python import warm_python
from tests.test_examples import EXAMPLES

KEY = """sk-it's-"a"-$0a1b2c"""
JUDGE = "reward.judge={url: 'http://127.0.0.1:8411/v1', model: m, rubric: Digits., api_key_env: JUDGE_KEY}"


@pytest.mark.root("ip", "sshd", "tmux")
def test_the_key_goes_over_ssh_in_no_script_or_command_line(run, tmux, network):
    command_lines = set()

    def has_ended():
        with suppress(subprocess.TimeoutExpired):
            launch.wait(0.3)
        for process in (process for host in (ssh.desk, server) for process in processes_of(host)):
            with suppress(psutil.Error):
                command_lines.add(" ".join(process.cmdline()))
        return launch.poll() is not None

    with Ssh(network) as ssh, warm_python(None) as python:
        server = ssh.servers[0]
        ssh.start(server, sys.executable, EXAMPLES / "judge/server.py")
        cluster = f"hosts=[root@{server.address}]", f"ssh={ssh.command}", f"python={python}"
        arguments = [*LAUNCH, "tmux", run.config, "reward.function=judge", JUDGE, "train.steps=1", "--wait"]
        arguments += [f"cluster.{setting}" for setting in cluster]
        prefix, environment = ssh.desk.prefix(ssh.hosts_file), os.environ | {"JUDGE_KEY": KEY}
        launch = subprocess.Popen([*prefix, *arguments], env=environment)
        until(has_ended, 200)
    # Neither the controller nor a grader starts without the key.
    assert launch.returncode == 0 and run.metrics()[0]["reward_mean"] > 0, logs(run)
    stored = [path.read_bytes() for path in run.folder.path.rglob("*") if path.is_file()]
    assert any("--role reward" in line for line in command_lines)
    assert not any(b"$0a1b2c" in content for content in [*stored, *map(str.encode, command_lines)])
