"""A version's manifest lists its files' digests. The manifest's own digest is the version's checksum."""

import json
from pathlib import Path

from areal_bus.errors import RunFailed
from areal_bus.store.files import digest
from areal_bus.store.folder import require_format

FORMAT = 1
MANIFEST = "manifest.json"


class BadWeights(RunFailed):
    """This copy of a version is missing, incomplete or not what the controller announced."""


def write_manifest(folder: Path, version: int) -> str:
    """Write the folder's manifest, and return the version's checksum."""
    files = {
        path.name: {"bytes": path.stat().st_size, "xxh3_128": digest(path)}
        for path in sorted(folder.iterdir())
    }
    manifest = {"format": FORMAT, "version": version, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
    return digest(folder / MANIFEST)


def file_sizes(folder: Path, checksum: str | None) -> dict[str, int]:
    return {name: int(entry["bytes"]) for name, entry in _entries(folder, checksum).items()}


def verify(folder: Path, checksum: str | None) -> None:
    for name, entry in _entries(folder, checksum).items():
        if _digest(folder / name) != entry["xxh3_128"]:
            raise BadWeights(f"{folder / name} is damaged: it does not match its checksum.")


def _entries(folder: Path, checksum: str | None) -> dict[str, dict[str, str | int]]:
    if _digest(folder / MANIFEST) != checksum:
        raise BadWeights(f"{folder} is not the version that the controller announced.")
    manifest = json.loads((folder / MANIFEST).read_text())
    require_format(manifest["format"], FORMAT, folder)
    return dict(manifest["files"])


def _digest(path: Path) -> str:
    try:
        return digest(path)
    except FileNotFoundError:
        raise BadWeights(f"{path} is missing.") from None
