"""The controller's side of the images: serving them to workers, keeping them, and deleting them again.

An image that no file of groups refers to may still be on its way into one. So deleting takes two turns:
the first notes which work is running, and the second comes when all of that has ended. It spares whatever was
used in between. This needs no record on disk, so it holds across a restart.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from pathlib import Path

from areal_bus import events
from areal_bus.controller.journal import Journal
from areal_bus.images import Image
from areal_bus.store.damage import MISSING, Damaged
from areal_bus.store.folder import RunFolder
from areal_bus.store.kept_images import digests_in, files_of_groups, image_files, sound_image, write_image

RowImages = Callable[[str], Image | None]  # it blocks, and gives None for a digest that no row has


class KeptImages:
    """Blocking, and for any thread."""

    def __init__(self, folder: RunFolder, of_rows: RowImages) -> None:
        self._folder, self._of_rows = folder, of_rows
        self._lock = threading.Lock()
        self._used: set[str] = set()
        self._named: dict[tuple[Path, int, int], set[str]] = {}  # by a file's path, size and time

    def find(self, digest: str) -> Image | None:
        return sound_image(self._folder, digest) or self._of_rows(digest)

    def keep(self, digest: str, data: bytes | None = None) -> bool:
        """Whether it is on disk now. `data` is needed only for a new image that is no row's."""
        with self._lock:
            self._used.add(digest)
        if sound_image(self._folder, digest):
            return True
        image = self._of_rows(digest) if data is None else Image.of(data)
        if not image or image.digest != digest:
            return False
        write_image(self._folder, image)
        return True

    def require(self, digests: Iterable[str]) -> None:
        for digest in digests:
            if not self.keep(digest):
                raise Damaged(self._folder.image(digest), MISSING)

    def forget_uses(self) -> None:
        with self._lock:
            self._used = set()

    def delete_unneeded(self) -> None:
        """Those that no stored group refers to, and that were not used since `forget_uses`."""
        files = list(image_files(self._folder))
        needed = self._needed() if files else set()
        for digest, path in files:
            # A user's own file may be named by another hash.
            if path.name != digest or (digest not in needed and sound_image(self._folder, digest)):
                with self._lock:
                    if digest not in self._used:
                        path.unlink(missing_ok=True)

    def _needed(self) -> set[str]:
        named = {}
        for path in files_of_groups(self._folder):
            try:
                found = path.stat()
            except FileNotFoundError:
                continue
            key = path, found.st_size, found.st_mtime_ns
            named[key] = self._named[key] if key in self._named else digests_in(path)
        self._named = named
        return set().union(*named.values())


class ImageServer:
    """For the event loop. The disk is left to the threads of two journals. `serving` also stores groups."""

    def __init__(self, kept: KeptImages, serving: Journal, deleting: Journal) -> None:
        self._kept, self._serving, self._deleting = kept, serving, deleting
        self._unanswered: set[str] = set()
        self._awaited: set[Hashable] | None = None
        self._is_draining = False

    def answer(
        self, request: events.ReadImage | events.KeepImage, send: Callable[[events.Reply], None]
    ) -> None:
        def finish(reply: events.Reply) -> None:
            self._unanswered.remove(request.key)
            send(reply)

        if request.key not in self._unanswered:  # a worker repeats itself while the disk is slow
            self._unanswered.add(request.key)
            self._serving.call(partial(self._reply_to, request), finish)

    def tidy(self, running: Collection[Hashable]) -> None:
        """`running` names each lease and each open evaluation."""
        if self._awaited is not None and self._awaited.isdisjoint(running):
            self._awaited, self._is_draining = None, True
            self._serving.write(then=self._delete)  # a group may still wait there, though its lease has ended
        elif self._awaited is None and not self._is_draining and self._deleting.is_idle:
            self._kept.forget_uses()
            self._awaited = set(running)

    def _delete(self) -> None:
        self._is_draining = False
        self._deleting.write(self._kept.delete_unneeded)

    def conclude(self) -> None:
        """Only once no more groups are being stored."""
        self._deleting.write(self._kept.forget_uses, self._kept.delete_unneeded)

    def _reply_to(self, request: events.ReadImage | events.KeepImage) -> events.Reply:
        if isinstance(request, events.KeepImage):
            return events.ImageKept(key=request.key, kept=self._kept.keep(request.digest, request.data))
        image = self._kept.find(request.digest)
        return events.ImageFile(key=request.key, data=image.data if image else None)
