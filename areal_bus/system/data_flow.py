"""Telling a slow load or write from a stuck one, by the system's counts. Libraries report no progress."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Between two looks. Heartbeats and log lines stay far below these.
_FEWEST_BYTES, _LEAST_MEMORY = 1 << 16, 1 << 20


class DataFlow:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._threads: set[int] = set()
        self._counts: dict[int, tuple[int, int]] = {}
        self._bytes = self._memory = 0

    @property
    def is_watching(self) -> bool:
        return bool(self._threads)

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        self._threads.add(thread := threading.get_native_id())
        try:
            yield
        finally:
            self._threads.remove(thread)

    def has_moved(self) -> bool:
        """Since the last call. Always False unless a thread is inside `in_this_thread`."""
        moved = [self._thread_has_moved(thread) for thread in list(self._threads)]
        return bool(moved) and (self._process_has_moved() or any(moved))

    def _process_has_moved(self) -> bool:
        """A library may read in threads of its own, or map a file into memory."""
        bytes_before, memory_before = self._bytes, self._memory
        self._memory = self._process.memory_info().rss
        with suppress(OSError):
            self._bytes = _bytes_moved(Path("/proc/self"))
        return self._bytes - bytes_before > _FEWEST_BYTES or abs(self._memory - memory_before) > _LEAST_MEMORY

    def _thread_has_moved(self, thread: int) -> bool:
        """A long fsync moves no bytes of ours, but the disk wakes the thread as each part is done."""
        folder = Path(f"/proc/self/task/{thread}")
        try:
            status, size = _fields(folder / "status"), _bytes_moved(folder)
        except OSError:
            return False
        wakings = int(status.get("voluntary_ctxt_switches", 0))
        size_before, wakings_before = self._counts.get(thread, (0, 0))
        self._counts[thread] = size, wakings
        return size != size_before or (status["State"].startswith("D") and wakings != wakings_before)


def _bytes_moved(folder: Path) -> int:
    counts = _fields(folder / "io")
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))


def _fields(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
    return {name: value.strip() for name, _, value in lines}
