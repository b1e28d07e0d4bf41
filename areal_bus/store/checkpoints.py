"""A checkpoint's header, which lists its files' digests. The header's own digest is its checksum."""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from areal_bus.store.damage import MISSING, Damaged, FileRecord, verify_files
from areal_bus.store.files import digest, sync
from areal_bus.store.folder import require_format

FORMAT = 2
HEADER = "checkpoint.json"
METADATA = ".metadata"  # torch's index of the tensors


class _Header(BaseModel):
    format: int
    step: int
    files: dict[str, FileRecord] = {}


def write_header(folder: Path, step: int, files: dict[str, FileRecord]) -> str:
    """The folder is still in staging, so nothing reads the header before it is whole."""
    (folder / HEADER).write_text(json.dumps(_Header(format=FORMAT, step=step, files=files).model_dump()))
    sync(folder / HEADER)
    sync(folder)
    return digest(folder / HEADER)


def verify_checkpoint(
    folder: Path, checksum: str | None = None, deep: bool = True, share: slice = slice(None)
) -> None:
    """Several processes can each take a `share` of the files."""
    path = folder / HEADER
    if not path.is_file():
        raise Damaged(path if folder.exists() else folder, MISSING)
    if checksum and digest(path) != checksum:
        raise Damaged(path)
    try:
        header = _Header.model_validate_json(path.read_bytes())
    except ValidationError:
        raise Damaged(path, "is damaged") from None
    require_format(header.format, FORMAT, path)
    if folder.name.isdigit() and header.step != int(folder.name):
        raise Damaged(path, f"is of step {header.step}")
    if header.format == 1:
        _verify_without_digests(folder, deep, share)
    elif header.files:
        verify_files(folder, dict(sorted(header.files.items())[share]), deep)
    else:
        raise Damaged(path, "is damaged")


def _verify_without_digests(folder: Path, deep: bool, share: slice) -> None:
    """Format 1 lists no digests. But torch stores each tensor as a zip archive, which has checksums."""
    path = folder / METADATA
    try:
        with path.open("rb") as index:
            pieces = list(_WithoutClasses(index).load().storage_data.values())
        for piece in pieces[share]:
            with (path := folder / piece.relative_path).open("rb") as file:
                if path.stat().st_size < piece.offset + piece.length:
                    raise EOFError
                file.seek(piece.offset)
                if deep and zipfile.ZipFile(io.BytesIO(file.read(piece.length))).testzip():
                    raise zipfile.BadZipFile
    except FileNotFoundError:
        raise Damaged(path, MISSING) from None
    except PermissionError:
        raise
    except Exception:  # a damaged pickle or archive can raise nearly anything
        raise Damaged(path, "is damaged") from None


class _Anything:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


class _WithoutClasses(pickle.Unpickler):
    """Reads a pickle's fields, and imports and runs nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return _Anything
