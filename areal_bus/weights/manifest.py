"""A version's manifest lists its files' digests. The manifest's own digest is the version's checksum."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from areal_bus.errors import RunFailed
from areal_bus.store.damage import MISSING, Damaged, FileRecord, record_files, verify_files
from areal_bus.store.files import digest
from areal_bus.store.folder import require_format

FORMAT = 1
MANIFEST = "manifest.json"


class BadWeights(RunFailed):
    """This copy of a version is missing, incomplete or not what the controller announced."""


class _Manifest(BaseModel):
    format: int
    version: int | None  # None for the final model
    files: dict[str, FileRecord]


def write_manifest(folder: Path, version: int | None) -> str:
    """Write the folder's manifest, and return the version's checksum."""
    manifest = _Manifest(format=FORMAT, version=version, files=record_files(folder, folder.rglob("*")))
    (folder / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=2))
    return digest(folder / MANIFEST)


def file_sizes(folder: Path, checksum: str | None) -> dict[str, int]:
    return {name: int(entry["bytes"]) for name, entry in _entries(folder, checksum).items()}


def verify(folder: Path, checksum: str | None) -> None:
    for name, entry in _entries(folder, checksum).items():
        if _digest(folder / name) != entry["xxh3_128"]:
            raise BadWeights(f"{folder / name} is damaged: it does not match its checksum.")


def verify_published(folder: Path, checksum: str | None, deep: bool = True) -> None:
    """For the run folder's own copy. With no checksum, the manifest is taken at its word."""
    if not (path := folder / MANIFEST).is_file():
        raise Damaged(path, MISSING)
    if checksum and digest(path) != checksum:
        raise Damaged(path)
    try:
        manifest = _Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        raise Damaged(path, "is damaged") from None
    require_format(manifest.format, FORMAT, path)
    verify_files(folder, manifest.files, deep)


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
