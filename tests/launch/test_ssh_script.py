"""The shell that starts a role on its host, run as sshd runs it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from areal_bus.launch.ssh_script import ON_THE_HOST


@pytest.fixture
def role_folder():
    folder = Path("/tmp") / f"areal-bus-{os.urandom(3).hex()}-reward"
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def on_the_host(role_folder, home, *arguments):
    """Debian's bash reads .bashrc when it sees SSH_CLIENT."""
    return subprocess.Popen(
        ["bash", "-c", ON_THE_HOST, "areal-bus", role_folder.name, *arguments],
        env={"HOME": str(home), "PATH": os.environ["PATH"], "SSH_CLIENT": "10.88.0.1 50000 22"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )


def follow(role_folder, script, home):
    with on_the_host(role_folder, home, "follow", "0", script, "address") as connection:
        output = connection.stdout.read()
    return connection.returncode, output


def test_a_slow_bashrc_does_not_count_against_the_time_that_a_role_has_to_start(role_folder, tmp_path):
    (tmp_path / ".bashrc").write_text(f"[[ -d {role_folder} ]] && sleep 15")
    assert follow(role_folder, 'echo "joining $1"; exit 7', tmp_path) == (7, "joining address\n")


def test_a_role_that_leaves_no_exit_status_fails_with_a_message(role_folder, tmp_path):
    status, output = follow(role_folder, "echo started; kill -s KILL $PPID", tmp_path)
    assert status == 1 and output.startswith("started\n") and "was killed, or did not start" in output


def test_a_role_that_its_window_ends_is_not_reported_as_an_error(role_folder, tmp_path):
    # As a role does, it outlasts the signal by a moment, in which its folder is removed.
    role = f"trap : TERM; echo started; while [[ -d {role_folder} ]]; do sleep 0.05; done"
    with on_the_host(role_folder, tmp_path, "follow", "0", role, "address") as connection:
        first_line = connection.stdout.readline()
        on_the_host(role_folder, tmp_path, "end").communicate()
        rest = connection.stdout.read()
    assert first_line == "started\n" and "error:" not in rest and not role_folder.exists()
