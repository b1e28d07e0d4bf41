"""Atomic writes and locks."""

import fcntl

import pytest

from areal_bus import UserError
from areal_bus.store.files import atomic_folder, atomic_path, write_atomically
from areal_bus.store.folder import RunFolder


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(path := tmp_path / "new" / "a", "old")
    with pytest.raises(OSError, match="full"), atomic_path(path) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "old"


def test_a_folder_replaces_the_old_one_and_what_a_killed_writer_left(tmp_path):
    (tmp_path / ".a.killed.partial").mkdir()
    for name in ("old", "new"):
        with atomic_folder(tmp_path / "a") as folder:
            (folder / name).touch()
            assert not (tmp_path / "a" / name).exists()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "a", tmp_path / "a" / "new"]


def test_controllers_of_any_version_exclude_each_other_by_flock(tmp_path):
    folder = RunFolder(tmp_path)
    assert not folder.has_controller() and not list(tmp_path.iterdir())
    with (tmp_path / "controller.lock").open("a") as other:
        with folder.locked(), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_SH)  # as `status` does
        assert not folder.has_controller()
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="has a running controller"), folder.locked():
            pass
