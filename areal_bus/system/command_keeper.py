"""The parent of one command, which ends all that the command has started. See kept_command.py.

    owner -> this script -> the command -> its own processes

A process whose parent dies becomes this one's child, even if it has started a new session. The script
imports nothing of ours, nor pathlib or contextlib, so that it starts in milliseconds.

    command_keeper.py SOCKET PROGRAM NAME ARGUMENT...

When the owner closes SOCKET, or dies, the command is stopped. The command's exit status is written there.
"""

import ctypes
import os
import select
import signal
import sys
import time

GRACE_S = 2.0  # between SIGTERM and SIGKILL
LONGEST_KILLING_S = 10.0  # a process that waits for a disk or a GPU may take longer, but it does die
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_START = 127


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended."""
    ended = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        pass
    return ended


def _wait(command: int, owner: int, signals: int) -> int:
    wakers, deadline = select.poll(), None
    wakers.register(owner, select.POLLIN)
    wakers.register(signals, select.POLLIN)
    while command not in (ended := _reap()):
        if deadline and time.monotonic() > deadline:
            return -signal.SIGKILL
        woken = dict(wakers.poll(50 if deadline else None))
        if signals in woken:
            os.read(signals, 4096)
        if owner in woken:
            wakers.unregister(owner)
            deadline = time.monotonic() + GRACE_S
            _signal(-command, signal.SIGTERM)
    return ended[command]


def _signal(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except OSError:  # it has gone, or runs as another user
        pass


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as file:  # noqa: PTH123
            return [int(pid) for pid in file.read().split()]
    except OSError:  # not Linux, or the /proc of another namespace. Only the process group is ended then.
        return []


def _kill_descendants() -> None:
    """Again and again, because each one's children become ours when it dies."""
    deadline = time.monotonic() + LONGEST_KILLING_S
    while (children := _children()) and time.monotonic() < deadline:
        for child in children:
            _signal(child, signal.SIGKILL)
        if not _reap():
            time.sleep(0.002)


def _main(owner: int, program: str, words: list[str]) -> None:
    os.set_inheritable(owner, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    # A scheduler signals every process of a job.
    for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        # In a process group of its own, because a script may end with `kill -9 0`.
        ignored = signal.SIGPIPE, signal.SIGXFSZ  # by Python
        command = os.posix_spawn(program, words, os.environ, setpgroup=0, setsigdef=ignored)
    except OSError as error:
        print(f"cannot start {program}: {error.strerror}", file=sys.stderr, flush=True)
        status = _CANNOT_START
    else:
        status = _wait(command, owner, signals)
        _signal(-command, signal.SIGKILL)
    _kill_descendants()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if the owner has died, this ends us quietly
    os.write(owner, str(status).encode())


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
