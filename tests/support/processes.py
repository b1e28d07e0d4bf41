"""Real areal-bus processes, forked from a server that has imported torch once for all tests."""

import inspect
import io
import multiprocessing.forkserver
import os
import pkgutil
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import structlog

from areal_bus.cli.app import exit_status, main
from areal_bus.observe.logs import configure_logs
from tests.support.forking import GRADERS, fork_children

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "pytest", "tests.support.preload"])


def until(condition, timeout_s=120):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.02)
    return value


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


class _Outcome:
    def succeed(self):
        assert self.wait() == 0, self.err
        return self.out

    def refuse(self):
        """A user's mistake: status 2, one message, no traceback."""
        assert self.wait() == 2, self.err
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        return self.err


class Call(_Outcome):
    """A command run to its end in this process. Not for one that starts a role, and so takes signals."""

    def __init__(self, *arguments):
        logging = structlog.get_config()
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            configure_logs()
            try:
                self._status = exit_status([str(argument) for argument in arguments])
            finally:
                structlog.configure(**logging)
        self.out, self.err = out.getvalue(), err.getvalue()

    def wait(self):
        return self._status


class Command(_Outcome):
    def __init__(self, arguments, files, environment=None, prepare=None, host=None, fork_graders=True):
        """`prepare` is a function and its arguments, called in the new process before the command."""
        self._out, self._err = files.with_suffix(".out"), files.with_suffix(".err")
        self._out.touch()
        self._err.touch()
        environment = {**os.environ, **(environment or {})}
        arguments = [str(argument) for argument in arguments]
        with chdir(Path(__file__).parents[2]):  # the server imports `tests` from its working folder
            multiprocessing.forkserver.ensure_running()
        self._process = FORKS.Process(
            target=_run, args=(arguments, self._out, self._err, environment, prepare, host, fork_graders)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def running(self):
        return self._process.exitcode is None

    def wait(self, timeout_s=200):
        self._process.join(timeout_s)
        assert not self.running, f"still running:\n{self.err}"
        return self._process.exitcode

    def wait_for_log(self, text):
        until(lambda: text in self.err or not self.running)
        assert text in self.err, self.err

    def signal(self, number):
        os.kill(self.pid, number)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def kill(self):
        self._process.kill()
        self._process.join()


def sabotage(owner, method):
    """Make a method raise, to show that nobody swallows it."""

    def fail(*_, **__):
        raise RuntimeError("sabotaged")

    async def fail_later(*_, **__):
        fail()

    target = pkgutil.resolve_name(owner)
    setattr(target, method, fail_later if inspect.iscoroutinefunction(getattr(target, method)) else fail)


def _run(arguments, out, err, environment, prepare, host, fork_graders):
    os.setsid()
    if fork_graders:
        fork_children(GRADERS)
    os.environ.clear()
    os.environ.update(environment)
    if host:  # only now, since the server has the PATH of whichever test started it
        host.enter()
    os.chdir(out.parent)
    os.dup2(os.open(out, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(os.open(err, os.O_WRONLY | os.O_APPEND), 2)
    if prepare:
        prepare[0](*prepare[1:])
    main(arguments)
