"""A role's clean-up ends what the role has started, and nothing else."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest

from areal_bus.system.processes import signal_group
from tests.support.processes import alive

pytestmark = pytest.mark.slow
DAEMON = "setsid sleep 999 >/dev/null 2>&1 & echo $!"
ROLE = f"""
import json, os, subprocess
from areal_bus.system.processes import kill_descendants_at_exit
kill_descendants_at_exit()
subprocess.run({DAEMON!r}, shell=True)
print(json.dumps(dict(os.environ)), flush=True)
input()
"""


@pytest.fixture
def own():
    """Takes the id of a process that the test has started, and ends it afterwards."""

    def end(process):
        with suppress(psutil.NoSuchProcess):
            process.kill()

    with ExitStack() as stack:

        def note(pid):
            stack.callback(end, process := psutil.Process(int(pid)))
            return process

        yield note


def python_after(shell_line, program):
    """Python takes the shell's place, and so its children, as it does after `exec` or `> >(tee log)`."""
    script = f"{shell_line}\nexec {shlex.join([sys.executable, '-c', program])}"
    return subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_child_that_the_role_took_over_from_its_shell_is_spared(own):
    with python_after(DAEMON, ROLE) as role:
        shells, roles = own(role.stdout.readline()), own(role.stdout.readline())
        role.communicate("\n")  # the output ends when the clean-up has
    assert alive([shells, roles]) == [shells]


def test_a_job_that_another_program_starts_with_the_roles_environment_is_spared(own):
    """As SLURM does for a workflow that calls sbatch."""
    with python_after("", ROLE) as role:
        roles = own(role.stdout.readline())
        job = own(subprocess.Popen(["sleep", "999"], env=json.loads(role.stdout.readline())).pid)
        role.kill()
        role.communicate()
    assert alive([job, roles]) == [job]


@pytest.mark.parametrize("has_a_child", [False, True])
def test_only_a_process_with_no_children_adopts_and_kills_orphans(own, has_a_child):
    program = (
        "import subprocess; from areal_bus.system.descendants import adopt_orphans, kill_descendants\n"
        f"adopt_orphans(); subprocess.run({DAEMON!r}, shell=True); input(); kill_descendants()"
    )
    with python_after(DAEMON if has_a_child else "", program) as role:
        daemons = [own(role.stdout.readline()) for _ in range(1 + has_a_child)]
        role.communicate("\n")
    assert alive(daemons) == (daemons if has_a_child else [])


def test_a_group_is_not_signalled_once_another_process_has_its_leaders_id(monkeypatch):
    signalled = []
    monkeypatch.setattr(os, "killpg", lambda group, _: signalled.append(group))
    signal_group(SimpleNamespace(pid=os.getpid(), returncode=0), 0)
    assert not signalled
    signal_group(SimpleNamespace(pid=os.getpid(), returncode=None), 0)
    assert signalled == [os.getpid()]
