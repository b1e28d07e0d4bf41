"""Files of a run that are not as they were written."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from shlex import quote

from pydantic import BaseModel

from areal_bus.errors import EndsTheRun
from areal_bus.store.files import digest

MISMATCH = "is damaged: it does not match its checksum"
MISSING = "is missing"


class Damaged(EndsTheRun):
    def __init__(self, path: Path, problem: str = MISMATCH) -> None:
        self.path, self.finding = path, f"{path} {problem}."
        marks = (folder / name for folder in path.parents for name in ("controller.lock", "run.json"))
        run = next((mark.parent for mark in marks if mark.exists()), None)
        super().__init__(f"{self.finding} {repair_advice(run or 'RUN')}")


def repair_advice(run: Path | str) -> str:
    return f"To return the run to its newest sound state, use: areal-bus repair {quote(str(run))}"


class FileRecord(BaseModel):
    bytes: int
    xxh3_128: str


def record_files(folder: Path, paths: Iterable[Path]) -> dict[str, FileRecord]:
    return {
        str(path.relative_to(folder)): FileRecord(bytes=path.stat().st_size, xxh3_128=digest(path))
        for path in sorted(paths)
        if path.is_file()
    }


def verify_files(folder: Path, records: Mapping[str, FileRecord], deep: bool = True) -> None:
    """Without `deep`, only the sizes are compared."""
    for name, record in records.items():
        if not (path := folder / name).is_file():
            raise Damaged(path, MISSING)
        if (size := path.stat().st_size) != record.bytes:
            raise Damaged(path, f"is damaged: it has {size:,} bytes, and should have {record.bytes:,}")
        if deep and digest(path) != record.xxh3_128:
            raise Damaged(path)
