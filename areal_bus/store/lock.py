"""The lock that keeps a second controller out of a run folder.

A free `flock` proves nothing, because a cluster's file system may keep locks local to each node, or have
none. So the holder also writes who it is into the file, and touches the file four times a second.

| Seen from           | The holder counts as gone                                                     |
|---------------------|-------------------------------------------------------------------------------|
| Its own machine     | As soon as its process has ended, and never before                            |
| Another machine     | When the file's time has not changed for a while. No two clocks are compared. |

A holder that was only frozen finds out from `require_ours` that another has taken its place.
"""

import errno
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import BaseModel

from areal_bus.errors import Fatal, UserError
from areal_bus.store import unrecorded_controller
from areal_bus.store.flock import is_locked, try_to_lock
from areal_bus.system.identity import ProcessIdentity, network_identity

_TOUCH_S = 0.25
_LOOK_S = 2.5  # for a question. Some file systems keep times in whole seconds.
_TAKE_OVER_S = 8.0  # longer, because a mistake here would end a live run
_POLL_S = 0.05
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class Holder(BaseModel):
    """The first line of the lock file."""

    token: str
    purpose: str
    process: ProcessIdentity
    supervisor: ProcessIdentity | None
    network: str
    file: tuple[int, int]  # its device and inode, which a copy does not share
    has_left: bool = False  # after an error, from which its supervisor may bring it back

    @property
    def stop_request(self) -> bytes:
        return f"stop {self.token}\n".encode()


class _Sight(NamedTuple):
    """What the lock file was like at one moment."""

    text: bytes = b""
    file: tuple[int, int] = (0, 0)
    touched_ns: int = 0

    @property
    def holder(self) -> Holder | None:
        try:
            return Holder.model_validate_json(self.text.partition(b"\n")[0])
        except ValueError:
            return None


_held_here: dict[Path, Holder] = {}  # by path, because a process makes many `RunLock`s for one folder


class RunLock:
    def __init__(self, path: Path) -> None:
        self.path = path

    def is_held(self) -> bool:
        """Writes nothing. It takes a few seconds if the last holder died on another machine."""
        return bool(is_locked(self.path)) or self._has_a_live_holder(self._look(), _LOOK_S)

    def holder(self) -> Holder | None:
        """Who took this lock last, alive or not. None after an orderly end, and in what is surely a copy."""
        sight = self._look()
        if not (holder := sight.holder) or holder.process.is_alive() is None:
            return holder
        # With another device number, it may be a copy or the same file through another mount.
        return None if holder.file[0] == sight.file[0] and holder.file != sight.file else holder

    def is_the_file_of(self, holder: Holder) -> bool:
        return self._look().file == holder.file

    def require_free(self) -> None:
        if self.is_held():
            raise self._refusal()

    @contextmanager
    def held(self, purpose: str = "controller") -> Iterator[None]:
        """`purpose` names any other command that takes the lock, which `stop` then leaves alone."""
        with self._open() as file:
            while not try_to_lock(file):  # a `status` command holds it for an instant
                self.require_free()
                time.sleep(_POLL_S)
            ours = _held_here[self.path.absolute()] = self._take(file, purpose)
            leaving, last_words = threading.Event(), b""
            toucher = threading.Thread(target=self._keep_touching, args=(file, ours, leaving), daemon=True)
            toucher.start()
            try:
                yield
            except Exception:
                if ours.supervisor:  # for `stop` to find
                    last_words = _line(ours.model_copy(update={"has_left": True}))
                raise
            finally:
                leaving.set()
                toucher.join()
                with suppress(OSError, Fatal):
                    self._require(ours)
                    _replace_contents(file, last_words)
                _held_here.pop(self.path.absolute(), None)

    def require_ours(self) -> None:
        """The holder calls this before it changes the folder. In any other process it does nothing."""
        if ours := _held_here.get(self.path.absolute()):
            self._require(ours)

    def ask_to_stop(self, holder: Holder) -> None:
        """Have the holder send itself SIGTERM. This reaches a machine that the network does not."""
        with suppress(OSError), os.fdopen(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(holder.stop_request)

    def _open(self) -> BinaryIO:
        try:
            return os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        except (PermissionError, IsADirectoryError) as error:
            raise UserError(f"{self.path}: cannot take the run's lock: {error.strerror}.") from None

    def _take(self, file: BinaryIO, purpose: str) -> Holder:
        stat = os.fstat(file.fileno())
        is_supervised = unrecorded_controller.SUPERVISED in os.environ and os.getppid()
        ours = Holder(
            token=os.urandom(8).hex(),
            purpose=purpose,
            process=ProcessIdentity.of(os.getpid()),
            supervisor=ProcessIdentity.of(os.getppid()) if is_supervised else None,
            network=network_identity(),
            file=(stat.st_dev, stat.st_ino),
        )
        while not self._has_a_live_holder(sight := self._look(), _TAKE_OVER_S):
            with _one_at_a_time(self.path.with_name(f"{self.path.name}.taking")):
                if self._look() == sight:
                    _replace_contents(file, _line(ours))
                    return ours
        raise self._refusal()

    def _has_a_live_holder(self, sight: _Sight, patience_s: float) -> bool:
        if not (holder := sight.holder):
            path = self.path
            return bool(
                unrecorded_controller.on_this_machine(path) or unrecorded_controller.listens_elsewhere(path)
            )
        alive = holder.process.is_alive()
        if holder.has_left or alive is False:
            return False
        if alive and holder.file[0] == sight.file[0]:
            return holder.file == sight.file
        return self._is_touched(sight, patience_s)

    def _is_touched(self, sight: _Sight, patience_s: float) -> bool:
        deadline = _first_seen(sight) + patience_s
        while True:
            is_late = time.monotonic() > deadline  # read first, in case we are the ones who stall
            if (now := self._look()) != sight:
                return bool(now.holder and not now.holder.has_left)
            if is_late:
                return False
            time.sleep(_POLL_S)

    def _look(self) -> _Sight:
        """Opens the file anew, which is what makes NFS ask its server."""
        try:
            with self.path.open("rb") as file:
                stat = os.fstat(file.fileno())
                return _Sight(file.read(1 << 16), (stat.st_dev, stat.st_ino), stat.st_mtime_ns)
        except OSError as error:
            if error.errno in (*_GONE, errno.EISDIR, errno.EACCES):
                return _Sight()
            raise

    def _require(self, ours: Holder) -> _Sight:
        sight, folder = self._look(), self.path.parent
        if sight.file != ours.file:
            raise Fatal(
                f"{folder} was moved or deleted while the run went on, or its {self.path.name} was. "
                "To resume, set output to where the folder is now."
            )
        if not sight.text.startswith(_line(ours)):
            successor = sight.holder.process if sight.holder else "another process"
            raise Fatal(f"{successor} has taken over {folder}, so this {ours.purpose} ends without writing.")
        return sight

    def _keep_touching(self, file: BinaryIO, ours: Holder, leaving: threading.Event) -> None:
        while not leaving.wait(_TOUCH_S):
            with suppress(OSError, Fatal):
                sight = self._require(ours)
                os.utime(file.fileno())
                if ours.stop_request in sight.text:
                    os.kill(os.getpid(), signal.SIGTERM)

    def _refusal(self) -> UserError:
        holder = self._look().holder
        who = f" ({holder.process})" if holder else ""
        if holder and holder.purpose != "controller":
            return UserError(f"{self.path.parent} is in use by `{holder.purpose}`{who}. Wait for it to end.")
        return UserError(
            f"{self.path.parent} has a running controller{who}. "
            "Stop it with `areal-bus stop`, or set another output."
        )


@lru_cache(64)
def _first_seen(sight: _Sight) -> float:
    """So that one process waits only once for a file that never changes."""
    return time.monotonic()


def _line(holder: Holder) -> bytes:
    return holder.model_dump_json().encode() + b"\n"


def _replace_contents(file: BinaryIO, text: bytes) -> None:
    """In place, because `flock` belongs to the inode."""
    os.pwrite(file.fileno(), text, 0)
    file.truncate(len(text))
    os.fsync(file.fileno())


@contextmanager
def _one_at_a_time(path: Path) -> Iterator[None]:
    """Making a folder is atomic on every file system. One that stays was left by a killed process."""
    deadline = time.monotonic() + _TAKE_OVER_S
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            break
        time.sleep(_POLL_S)
        if time.monotonic() > deadline:
            with suppress(FileNotFoundError):
                path.rmdir()
            deadline = time.monotonic() + _TAKE_OVER_S
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            path.rmdir()
