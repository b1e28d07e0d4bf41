"""The run's lock, and the other files that stand for a process, where `flock` is of no help."""

import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest

from areal_bus.bus.registry import local_controller, registered
from areal_bus.bus.sockets import Address
from areal_bus.errors import Fatal, UserError
from areal_bus.store import lock as locks
from areal_bus.store.lock import RunLock
from areal_bus.system.identity import ProcessIdentity
from areal_bus.weights.mirror import mirror_home
from tests.support.nodes import as_a_node
from tests.support.processes import FORKS

pytestmark = pytest.mark.slow
FLOCKS = pytest.mark.parametrize("flock", ["local", errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])


def serve(pipe, enter, arguments, flock, host, barrier):
    """Enter a context, and then answer each message by checking the lock."""
    as_a_node(flock, host)
    locks._TOUCH_S = 0.02
    if barrier:
        barrier.wait()
    try:
        with enter(*arguments) as value:
            pipe.send(value or "holding")
            while pipe.recv():
                RunLock(arguments[0]).require_ours()
                pipe.send("ours")
    except (UserError, Fatal) as error:
        pipe.send(str(error))


def hold(path):
    return RunLock(path).held()


@contextmanager
def hold_as_the_first_release(path):
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Other:
    """A process whose file locks this one does not see."""

    def __init__(self, *arguments, enter=hold, flock="local", host=None, barrier=None):
        self.pipe, theirs = FORKS.Pipe()
        self.process = FORKS.Process(target=serve, args=(theirs, enter, arguments, flock, host, barrier))
        self.process.start()

    def hear(self):
        assert self.pipe.poll(60)
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def other():
    with ExitStack() as stack:

        def start(*arguments, **options):
            stack.callback((started := Other(*arguments, **options)).kill)
            return started

        yield start


@pytest.fixture
def lock(tmp_path):
    (tmp_path / "run").mkdir()
    return RunLock(tmp_path / "run" / "controller.lock")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "_LOOK_S", 0.1)
    monkeypatch.setattr(locks, "_TAKE_OVER_S", 0.1)


@FLOCKS
@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_of_controllers_that_start_at_once_one_gets_the_lock(lock, other, flock, host):
    barrier = FORKS.Barrier(4)
    rivals = [other(lock.path, flock=flock, host=host and f"{host}{n}", barrier=barrier) for n in range(4)]
    said = [rival.hear() for rival in rivals]
    assert said.count("holding") == 1 and sum("has a running controller" in text for text in said) == 3
    assert lock.is_held()
    winner = rivals[said.index("holding")]
    winner.pipe.send(False)
    winner.process.join()
    assert not lock.is_held() and list(lock.path.parent.iterdir()) == [lock.path]


def test_on_its_own_machine_a_frozen_holder_keeps_the_lock_and_a_killed_one_frees_it_at_once(
    lock, other, monkeypatch
):
    monkeypatch.setattr(RunLock, "_is_touched", lambda *_: pytest.fail("it waited"))
    holder = other(lock.path)
    assert holder.hear() == "holding"
    os.kill(holder.process.pid, signal.SIGSTOP)
    assert lock.is_held()
    copy = RunLock(shutil.copytree(lock.path.parent, lock.path.parent.with_name("copy")) / lock.path.name)
    assert not copy.is_held() and not copy.holder()
    holder.kill()
    left = lock.path.read_bytes(), lock.path.stat().st_mtime_ns
    assert not lock.is_held() and (lock.path.read_bytes(), lock.path.stat().st_mtime_ns) == left
    with lock.held(), copy.held():
        lock.require_ours()


@pytest.mark.parametrize("clock_error_s", [-(10**6), 10**6])
def test_a_holder_that_froze_on_another_machine_is_replaced_and_then_may_not_write(
    lock, other, impatient, clock_error_s
):
    holder = other(lock.path, host="elsewhere")
    assert holder.hear() == "holding"
    os.kill(holder.process.pid, signal.SIGSTOP)
    os.utime(lock.path, (0, lock.path.stat().st_mtime + clock_error_s))
    with lock.held():
        os.kill(holder.process.pid, signal.SIGCONT)
        holder.pipe.send(True)
        assert f"process {os.getpid()} on {socket.gethostname()} has taken over" in holder.hear()
        lock.require_ours()


def test_a_copy_of_a_run_that_is_live_on_another_machine_is_free(lock, other, impatient):
    assert other(lock.path, host="elsewhere").hear() == "holding"
    copy = RunLock(shutil.copytree(lock.path.parent, lock.path.parent.with_name("copy")) / lock.path.name)
    with copy.held():
        copy.require_ours()


@pytest.mark.parametrize("fate", ["moved", "deleted", "moved and copied back"])
def test_a_holder_notices_that_its_folder_is_gone_and_does_not_make_it_again(lock, fate):
    folder = lock.path.parent
    with lock.held():
        moved = folder.rename(folder.with_name("moved"))
        if fate == "deleted":
            shutil.rmtree(moved)
        elif fate != "moved":
            shutil.copytree(moved, folder)
        with pytest.raises(Fatal, match="was moved or deleted"):
            RunLock(lock.path).require_ours()
    assert folder.exists() == (fate == "moved and copied back")


@pytest.mark.parametrize("text", [b"", b"\xff\0" * 999, b"[]", b'{"token": "a", "pro'])
def test_a_damaged_lock_and_what_a_killed_taker_left_are_harmless(lock, impatient, text):
    lock.path.write_bytes(text)
    lock.path.with_name("controller.lock.taking").mkdir()
    assert not lock.is_held()
    with lock.held():
        assert lock.is_held()


def test_a_process_is_not_taken_for_an_earlier_one_with_its_id():
    ours = ProcessIdentity.of(os.getpid())
    earlier, elsewhere = (ours.model_copy(update={field: "1"}) for field in ("started", "table"))
    assert [process.is_alive() for process in (ours, earlier, elsewhere)] == [True, False, None]
    assert [process.send(signal.SIGCONT) for process in (ours, earlier, elsewhere)] == [True, False, False]


def test_a_controller_of_the_first_release_is_found_by_its_process_or_its_ports(lock, other):
    folder, old = lock.path.parent, other(lock.path, enter=hold_as_the_first_release)
    assert old.hear() == "holding"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        info = {"pid": old.process.pid, "address": f"tcp://localhost:{port}", "ports": {"queries": port}}
        (folder / "run.json").write_text(json.dumps(info | {"format": 1}))
        assert lock.is_held()
        old.kill()
        assert not lock.is_held()
        (folder / "status.json").write_text(json.dumps({"state": "running", "output": str(folder)}))
        assert lock.is_held()
        assert not RunLock(shutil.copytree(folder, folder.with_name("copy")) / lock.path.name).is_held()
        (folder / "run.json").write_text(json.dumps(info | {"format": 2}))
        assert not lock.is_held()  # a later controller would be in the lock file, so the port is another's
        (folder / "run.json").write_text(json.dumps(info | {"format": 1}))
    assert not lock.is_held()


def test_a_dead_controllers_pid_may_now_be_the_id_of_one_of_our_threads(lock):
    done = threading.Event()
    thread = threading.Thread(target=done.wait, daemon=True)
    thread.start()
    (lock.path.parent / "run.json").write_text(json.dumps({"pid": thread.native_id, "format": 1}))
    with lock.held():
        assert lock.holder().process.pid == os.getpid()
    done.set()


@contextmanager
def register(config_home):
    os.environ["XDG_CONFIG_HOME"] = config_home
    with registered(Address("127.0.0.1", 5), "runs/a"):
        yield


@FLOCKS
def test_workers_find_a_local_controller_for_as_long_as_it_lives(other, flock):
    controller = other(os.environ["XDG_CONFIG_HOME"], enter=register, flock=flock)
    assert controller.hear() == "holding" and local_controller() == Address("127.0.0.1", 5)
    controller.kill()
    assert local_controller() is None


@FLOCKS
def test_a_generator_removes_only_the_weights_of_those_that_died_on_its_machine(tmp_path, other, flock):
    def start(**options):
        generator = other(str(tmp_path), "run", enter=mirror_home, flock=flock, **options)
        return generator, generator.hear()

    (_, live), (_, remote), (killed, left) = start(), start(host="elsewhere"), start()
    killed.kill()
    start()
    assert live.exists() and remote.exists() and not left.exists()
