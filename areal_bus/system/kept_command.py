"""Running a command so that nothing that it starts outlives it, or us. command_keeper.py sees to that."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from areal_bus.system import command_keeper

_LONGEST_ENDING_S = command_keeper.GRACE_S + command_keeper.LONGEST_KILLING_S + 5
_CHUNK_BYTES = 1 << 20  # the most that a pipe holds


class Output:
    """The last `limit` bytes from a pipe, which is read all the time, so that its writer never waits."""

    def __init__(self, pipe: IO[Any] | socket.socket, limit: int, undo: ExitStack) -> None:
        self._fd, self._limit, self._data = pipe.fileno(), limit, bytearray()
        self.ended, self.overflowed = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._fd, False)
        self._loop.add_reader(self._fd, self.read)
        undo.callback(self._loop.remove_reader, self._fd)

    @property
    def text(self) -> str:
        return self._data.decode(errors="replace")

    def read(self) -> None:
        with suppress(BlockingIOError):
            if not (chunk := os.read(self._fd, _CHUNK_BYTES)):
                self._loop.remove_reader(self._fd)
                self.ended.set()
            self._data += chunk
            if len(self._data) > self._limit:
                del self._data[: -self._limit]
                self.overflowed.set()


class KeptCommand:
    def __init__(self, stdout: Output, stderr: Output, report: Output) -> None:
        self.stdout, self.stderr, self._report = stdout, stderr, report
        self.ended = report.ended  # with all that it has started

    @property
    def has_reported(self) -> bool:
        return bool(self._report.text)

    @property
    def status(self) -> int:
        """Its exit status, or minus the signal that ended it. A keeper that was killed reports nothing."""
        return int(self._report.text or -signal.SIGKILL)


@asynccontextmanager
async def kept_command(
    program: str,
    words: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    stdin: bytes,
    stdout_bytes: int,
    stderr_bytes: int,
) -> AsyncIterator[KeptCommand]:
    """Leaving the block stops the command, and waits for its end. Its output and status are then complete."""
    ours, theirs = socket.socketpair()
    with ours, ExitStack() as undo:
        with theirs:
            # Popen uses vfork. uvloop's own way would copy the page tables of a process that holds a model.
            keeper = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-I", "-S", command_keeper.__file__, str(theirs.fileno()), program, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
        assert keeper.stdin and keeper.stdout and keeper.stderr
        for pipe in (keeper.stdin, keeper.stdout, keeper.stderr):
            undo.enter_context(pipe)
        _feed(keeper.stdin, memoryview(stdin), undo)
        outputs = Output(keeper.stdout, stdout_bytes, undo), Output(keeper.stderr, stderr_bytes, undo)
        command = KeptCommand(*outputs, Output(ours, 100, undo))
        try:
            yield command
        finally:
            with suppress(OSError):
                ours.shutdown(socket.SHUT_WR)
            await _until_ended(keeper, command)
            for output in outputs:
                output.read()


async def _until_ended(keeper: "subprocess.Popen[bytes]", command: KeptCommand) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(command.ended.wait(), _LONGEST_ENDING_S)
    if not command.has_reported:
        _kill_session(keeper.pid)
    while keeper.poll() is None:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def _kill_session(keeper: int) -> None:
    """For when the keeper itself was killed or suspended. Its id stays its own until we wait for it."""
    for pid in (keeper, *psutil.pids()):
        with suppress(OSError):
            if os.getsid(pid) == keeper:
                os.kill(pid, signal.SIGKILL)


def _feed(pipe: IO[bytes], data: memoryview, undo: ExitStack) -> None:
    """Write as fast as the command reads, which may be never."""
    loop, fd = asyncio.get_running_loop(), pipe.fileno()

    def write() -> None:
        nonlocal data
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            data = data[:0]
        if not data:
            close()

    def close() -> None:
        if not pipe.closed:
            loop.remove_writer(fd)
            pipe.close()

    os.set_blocking(fd, False)
    loop.add_writer(fd, write)
    undo.callback(close)
