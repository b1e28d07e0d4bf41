"""`stop` ends a run whatever state its controller is in, and `status` names a damaged file."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from areal_bus.observe import stopping
from areal_bus.store import lock
from tests.support.forking import fork_roles
from tests.support.nodes import as_a_node
from tests.support.processes import Call, alive, until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stopping, "_TERMINATE_AFTER_S", 0.3)


def block_the_loop_at_a_stop():
    from areal_bus.controller.coordinator import Coordinator

    Coordinator.stop = lambda *_, **__: time.sleep(999)
    fork_roles()


def started(run, *arguments, **options):
    controller = run.controller(*arguments, **options)
    until(run.folder.status.exists)
    return controller


@pytest.mark.parametrize("node", [("local", None), (errno.ENOSYS, "elsewhere")])
def test_a_run_is_seen_and_stopped_where_its_file_lock_is_not(run, node):
    controller = started(run, prepare=(as_a_node, *node))
    assert ": running" in Call("status", run.folder.path).succeed()
    assert "has a running controller" in Call("train", run.config).refuse()
    assert ": stopped" in Call("stop", run.folder.path).succeed() and controller.wait() == 0


@pytest.mark.root("ip")
def test_a_run_that_listens_on_another_machines_loopback_is_seen_and_stopped(run, network, impatient):
    controller = started(run, host=network.add("n1"), prepare=(as_a_node,))
    shown = Call("status", run.folder.path).succeed()
    assert ": running" in shown and "listens only on n1" in shown
    assert ": stopped" in Call("stop", run.folder.path).succeed() and controller.wait() == 0


def test_stopping_a_copy_leaves_the_live_run_alone(run):
    started(run, "--restart", prepare=(fork_roles,))
    copy = shutil.copytree(run.folder.path, run.home / "copy")
    assert ": crashed" in Call("stop", copy).succeed() and run.status().state == "running"


@pytest.mark.parametrize("disk", ["the same", "another"])
def test_stopping_a_copy_whose_controller_is_starting_leaves_the_live_run_alone(run, monkeypatch, disk):
    for name in ("_TERMINATE_AFTER_S", "_KILL_AFTER_S"):
        monkeypatch.setattr(stopping, name, 0.3)
    started(run)
    copy = shutil.copytree(run.folder.path, run.home / "copy")
    if disk == "another":
        holder = run.folder.lock.holder().model_copy(update={"file": (0, 0)})
        (copy / "controller.lock").write_text(holder.model_dump_json() + "\n")
    with (copy / "controller.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # which a controller does first
        assert "still starting" in Call("status", copy).err
        Call("stop", copy)
    assert run.status().state == "running"


def test_a_frozen_controller_is_woken_and_stops_in_order(run, impatient):
    controller = started(run)
    controller.signal(signal.SIGSTOP)
    assert ": stopped" in Call("stop", run.folder.path).succeed() and controller.wait() == 0


def test_a_blocked_controller_is_killed_and_not_started_again(run, impatient, monkeypatch):
    monkeypatch.setattr(stopping, "_KILL_AFTER_S", 0.3)
    supervisor = started(run, "--restart", "recovery.backoff_s=0", prepare=(block_the_loop_at_a_stop,))
    processes = [psutil.Process(supervisor.pid), *supervisor.descendants()]
    stop = Call("stop", run.folder.path)
    assert ": crashed" in stop.succeed() and "so it is killed" in stop.err
    assert not alive(processes) and supervisor.err.count("join with") == 1


def test_a_controller_that_is_about_to_be_started_again_is_not(run):
    supervisor = started(run, "--restart", "recovery.backoff_s=60", prepare=(fork_roles,))
    os.kill(run.folder.info().pid, signal.SIGKILL)
    supervisor.wait_for_log("Starting it again")
    Call("stop", run.folder.path).succeed()
    assert supervisor.wait() and supervisor.err.count("join with") == 1


def test_a_controller_that_is_frozen_on_another_machine_is_named_and_stops_when_it_wakes(run, monkeypatch):
    monkeypatch.setattr(lock, "_LOOK_S", 0.1)
    controller = started(run, prepare=(as_a_node, "local", "elsewhere"))
    controller.signal(signal.SIGSTOP)
    until(lambda: not run.folder.has_controller())
    stop = Call("stop", run.folder.path)
    assert stop.wait() == 1 and f"process {controller.pid} on elsewhere. Run this command there" in stop.err
    controller.signal(signal.SIGCONT)
    assert controller.wait() == 0


def test_stop_leaves_another_holder_of_the_lock_alone(run):
    run.folder.create()
    with run.folder.lock.held("areal-bus repair"):
        assert "in use by `areal-bus repair`" in Call("stop", run.folder.path).refuse()


def test_a_run_with_damaged_files_stops_and_status_names_the_file_and_the_way_on(run, impatient):
    controller, info = started(run), run.folder.path / "run.json"
    sound = info.read_bytes()
    info.write_text("{")
    Call("stop", run.folder.path).succeed()
    assert controller.wait() == 0
    info.write_bytes(sound)
    for path in (run.folder.status, info):
        for text in (b"", b"\xff", b"[]", b"{}"):
            path.write_bytes(text)
            message = Call("status", run.folder.path).refuse()
            assert path.name in message and "areal-bus repair" in message


def test_a_controller_that_wakes_after_it_was_replaced_exits_and_writes_nothing(run, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in run.folder.path.iterdir() if path.is_file()}

    monkeypatch.setattr(lock, "_TAKE_OVER_S", 0.1)
    frozen = started(run, prepare=(as_a_node, "local", "elsewhere"))
    run.status()  # by which time its first writes are done
    frozen.signal(signal.SIGSTOP)
    until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    with run.folder.locked():
        before = contents()
        frozen.signal(signal.SIGCONT)
        assert frozen.wait() == 1 and f"process {os.getpid()} on" in frozen.err
        assert contents() == before


@pytest.mark.programs("cc")
@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK"])
def test_a_run_starts_and_stops_on_a_file_system_with_no_locks_of_any_kind(run, tmp_path, error):
    library, source = tmp_path / "no_locks.so", Path(__file__).parents[1] / "support" / "no_locks.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-DERROR={error}", "-o", library, source, "-ldl"], check=True)
    command = [sys.executable, "-m", "areal_bus", "run", "--role", "controller", "--config", run.config]
    with subprocess.Popen(command, env=os.environ | {"LD_PRELOAD": str(library)}) as controller:
        try:
            until(lambda: run.folder.status.exists() or controller.poll())
            assert ": stopped" in Call("stop", run.folder.path).succeed() and controller.wait() == 0
        finally:
            controller.kill()


def test_a_controller_whose_folder_is_moved_exits_and_makes_no_new_one(run):
    controller = started(run, "--restart", prepare=(fork_roles,))
    run.folder.path.rename(run.home / "moved")
    assert controller.wait() == 1 and "was moved or deleted" in controller.err
    assert not run.folder.path.exists()
