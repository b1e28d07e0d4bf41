"""A version's manifest lists its files' digests. The manifest's own digest is the version's checksum."""

import json
from pathlib import Path

from areal_bus.errors import RunFailed
from areal_bus.store.files import digest
from areal_bus.store.folder import require_format

FORMAT = 1
MANIFEST = "manifest.json"


def seal(folder: Path, version: int) -> str:
    files = {
        path.name: {"bytes": path.stat().st_size, "xxh3_128": digest(path)}
        for path in sorted(folder.iterdir())
    }
    (folder / MANIFEST).write_text(
        json.dumps({"format": FORMAT, "version": version, "files": files}, indent=2)
    )
    return digest(folder / MANIFEST)


def verify(folder: Path, checksum: str | None) -> None:
    try:
        if digest(folder / MANIFEST) != checksum:
            raise RunFailed(f"{folder} is not the version that the controller announced.")
        manifest = json.loads((folder / MANIFEST).read_text())
        require_format(manifest["format"], FORMAT, folder)
        for name, entry in manifest["files"].items():
            if digest(folder / name) != entry["xxh3_128"]:
                raise RunFailed(f"{folder / name} is damaged: it does not match its checksum.")
    except FileNotFoundError as error:
        raise RunFailed(
            f"{error.filename} is missing. Generators must be able to read the run folder."
        ) from None
