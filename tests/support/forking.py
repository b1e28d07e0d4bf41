"""Starting the product's own child processes by fork, which takes milliseconds where Python takes seconds.

A forked child has the arguments, environment, streams and session that the product asked for. It skips
only the imports, which its parent has done.
"""

import asyncio
import gc
import os
import runpy
import signal
import sys
import traceback
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from contextlib import suppress
from pathlib import Path

from areal_bus.system.processes import python_module

GRADERS, ROLES = "areal_bus.rewards.grader", "areal_bus"


def fork_children(*modules):
    """From now on this process forks for `python -m MODULE`. Other commands start as usual."""
    start_afresh, python_path = asyncio.create_subprocess_exec, os.environ.get("PYTHONPATH")

    async def start(*command, **options):
        wanted = any(list(command[:4]) == python_module(module) for module in modules)
        if wanted and options["env"].get("PYTHONPATH") == python_path:
            return await _fork(command[3], command[4:], **options)
        return await start_afresh(*command, **options)

    if hasattr(os, "pidfd_open"):
        asyncio.create_subprocess_exec = start


def fork_roles():
    """For `prepare`, in a command that supervises roles."""
    fork_children(ROLES)


def become(module, arguments, environment):
    """Go on as `python -m MODULE ARGUMENTS` would. Never returns."""
    status = 1
    try:
        os.environ.clear()
        os.environ.update(environment)
        sys.argv = [module, *arguments]
        runpy.run_module(module, run_name="__main__")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


class _Process:
    """What the product uses of an `asyncio.subprocess.Process`."""

    stdin = stdout = stderr = returncode = None

    def __init__(self, pid):
        self.pid, self._ended, self._pidfd = pid, asyncio.Event(), os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._pidfd, self._reap)

    async def wait(self):
        await self._ended.wait()
        return self.returncode

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    def _reap(self):
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._ended.set()


async def _fork(module, arguments, *, env, start_new_session, stdin, stdout, stderr=None):
    assert stdin in (PIPE, DEVNULL) and stdout == PIPE and stderr in (None, STDOUT, PIPE)
    (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
    our_errors, their_errors = os.pipe() if stderr == PIPE else (None, 1 if stderr == STDOUT else 2)
    inherited, (started, starting) = _open_files(), os.pipe()
    if not (pid := os.fork()):
        gc.freeze()  # the parent's objects must never close a file number that is ours by then
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        if start_new_session:
            os.setsid()
        os.dup2(their_input, 0)
        os.dup2(their_output, 1)
        os.dup2(their_errors, 2)
        # Not all files, because libuv opens some for the child as it forks.
        for file in (*(file for file, _ in inherited & _open_files() if file > 2), started, starting):
            os.close(file)
        become(module, arguments, env)
    os.close(starting)
    os.read(started, 1)  # so that a signal finds it in its own session, with no handler of ours
    for file in (started, their_input, their_output):
        os.close(file)
    loop, process = asyncio.get_running_loop(), _Process(pid)
    process.stdout = await _reader(our_output)
    if stderr == PIPE:
        os.close(their_errors)
        process.stderr = await _reader(our_errors)
    if stdin == PIPE:
        process.stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(our_input, "wb"))
    else:
        os.close(our_input)
    return process


async def _reader(file):
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(file, "rb")
    )
    return reader


def _open_files():
    found = set()
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            found.add((int(link.name), link.readlink()))
    return found
