"""A fresh folder for each run of a command, within one that belongs to this process."""

import os
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.store.folder import RunFolder
from areal_bus.store.owned import owned, owner_is_alive
from areal_bus.system.encoding import to_system
from areal_bus.system.threads import in_thread

_PREFIX = "areal-bus-scratch-"


def scratch_root(config: Config) -> Path:
    """Nodes share the run folder, and a reward worker may be on another node than the command."""
    if config.rollout.scratch_root:
        return Path(to_system(config.rollout.scratch_root))
    run = RunFolder(to_system(config.output))
    if config.cluster.node_count > 1 and run.holds_a_run():
        return run.scratch
    return Path(tempfile.gettempdir())


@asynccontextmanager
async def scratch_home(root: Path) -> AsyncIterator[Path]:
    """A folder for this process. Those that killed processes have left are removed."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
    except OSError as error:
        raise UserError(f"rollout.scratch_root {root}: cannot write there: {error.strerror}.") from None
    try:
        with owned(home / "owner"):
            await in_thread(_remove_leftovers, root)
            try:
                yield home
            finally:
                await in_thread(_empty, home)
    finally:
        with suppress(OSError):
            home.rmdir()


@asynccontextmanager
async def scratch_folder(home: Path) -> AsyncIterator[Path]:
    home.mkdir(mode=0o700, exist_ok=True)  # something may have cleared the temporary folder
    folder = Path(tempfile.mkdtemp(prefix="", dir=home))
    try:
        yield folder
    finally:
        await in_thread(_remove, folder)


def _remove_leftovers(root: Path) -> None:
    for home in root.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_ours = not home.is_symlink() and home.stat().st_uid == os.getuid()
            if is_ours and (home / "owner").is_file() and owner_is_alive(home / "owner") is False:
                _empty(home)
                _remove(home)


def _empty(home: Path) -> None:
    """The owner's file stays, so that another process finishes the work if this one is killed."""
    for path in list(home.glob("*")):
        if path.name != "owner":
            _remove(path)


def _remove(path: Path) -> None:
    """Also folders without write permission, such as Go's module cache. It follows no link."""
    with suppress(OSError, RecursionError):
        if not _open_up(path):
            path.unlink()
            return
        shutil.rmtree(path, ignore_errors=True)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                _open_up(Path(parent, name))
        shutil.rmtree(path, ignore_errors=True)


def _open_up(path: Path) -> bool:
    """False if it is no folder."""
    if not stat.S_ISDIR(path.lstat().st_mode):
        return False
    with suppress(PermissionError):  # a container may have made it as root
        path.chmod(0o700)
    return True
