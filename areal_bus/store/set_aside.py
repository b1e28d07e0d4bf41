"""Where a repair puts what it takes out of a run folder."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from areal_bus.store.folder import RunFolder


class SetAside:
    """Each file keeps its path within the run folder, and the first copy of it stays."""

    def __init__(self, folder: RunFolder) -> None:
        self._run = folder.path
        self.path = folder.set_aside / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.urandom(2).hex()}"

    def move(self, *paths: Path) -> None:
        for path, target in self._targets(paths):
            shutil.move(path, target)

    def copy(self, *paths: Path) -> None:
        for path, target in self._targets(paths):
            shutil.copy2(path, target)

    def _targets(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
        for path in filter(Path.exists, paths):
            target = self.path / path.relative_to(self._run)
            target.parent.mkdir(parents=True, exist_ok=True)
            while target.exists():
                target = target.with_name(f"{target.name}.later")
            yield path, target
