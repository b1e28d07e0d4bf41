"""The tokens of unfinished groups, kept in case their generator is lost.

They need not outlast this controller, because generators send them all again to the next one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from pathlib import Path
from uuid import uuid4

import xxhash

from areal_bus.controller.journal import Action, Journal
from areal_bus.events import ReadTokens, SavedTokens
from areal_bus.store.files import remove

_REPLY_BYTES = 4 << 20


class TokenStore:
    """Each group's bytes only grow. At half of `max_bytes`, they all go to disk, in a file for each group."""

    def __init__(self, folder: Path, journal: Journal, max_bytes: int) -> None:
        self._folder, self._journal, self._max_bytes = folder, journal, max_bytes
        self._id = uuid4().hex
        self._held: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._held_bytes = 0
        self._on_disk: Counter[str] = Counter()
        self._unwritten_bytes = 0  # on their way to the disk

    def add(self, pieces: Mapping[str, bytes], then: Action) -> None:
        """`then` waits for a slow disk, and so holds the generators' next pieces back.

        While memory is full, the pieces are not taken and `then` never runs, so their generator repeats them.
        """
        if self._held_bytes + self._unwritten_bytes > self._max_bytes:
            return
        for group, data in pieces.items():
            self._held[group] += data
            self._held_bytes += len(data)
        if self._held_bytes > self._max_bytes // 2:
            held, size = self._held, self._held_bytes
            self._held, self._held_bytes = defaultdict(bytearray), 0
            self._on_disk.update({group: len(data) for group, data in held.items()})
            self._unwritten_bytes += size
            self._journal.write(partial(self._append, held), then=partial(self._written, size))
        if self._unwritten_bytes:
            self._journal.write(then=then)
        else:
            then()

    def read(self, request: ReadTokens, then: Callable[[SavedTokens], object]) -> None:
        on_disk, held = self._on_disk[request.group], self._held.get(request.group, b"")

        def reply(data: bytes) -> None:
            then(SavedTokens(key=request.key, data=data, size=on_disk + len(held), store=self._id))

        if request.offset < on_disk:
            self._journal.call(partial(self._read, request.group, request.offset), reply)
        else:
            start = request.offset - on_disk
            reply(bytes(held[start : start + _REPLY_BYTES]))

    def keep_only(self, groups: Container[str]) -> None:
        for group in [group for group in self._held if group not in groups]:
            self._held_bytes -= len(self._held.pop(group))
        if ended := [group for group in self._on_disk if group not in groups]:
            for group in ended:
                del self._on_disk[group]
            self._journal.write(partial(self._delete, ended))

    def clear(self) -> None:
        """With the files that an earlier controller left."""
        self.keep_only(())
        self._journal.write(partial(remove, self._folder))

    def _written(self, size: int) -> None:
        self._unwritten_bytes -= size

    def _path(self, group: str) -> Path:
        return self._folder / xxhash.xxh3_128_hexdigest(group.encode())

    def _append(self, held: Mapping[str, bytearray]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for group, data in held.items():
            with self._path(group).open("ab") as file:
                file.write(data)

    def _read(self, group: str, offset: int) -> bytes:
        with self._path(group).open("rb") as file:
            file.seek(offset)
            return file.read(_REPLY_BYTES)

    def _delete(self, groups: Iterable[str]) -> None:
        for group in groups:
            self._path(group).unlink(missing_ok=True)
