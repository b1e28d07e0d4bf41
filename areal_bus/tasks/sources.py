"""What a user may name as data: files, folders, patterns, Hugging Face data sets and our own."""

import glob
import re
from pathlib import Path

import structlog

from areal_bus.errors import UserError

log = structlog.get_logger()
BUILTIN = "builtin:"
HUB = "hf:"
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def pinned_source(source: str) -> str:
    """The same data, named so that a process in another folder finds it."""
    if source.startswith((BUILTIN, HUB)):
        return source
    path = Path(source).expanduser()
    if _HUB_NAME.fullmatch(source) and not _DATA_FILE.search(source) and not path.parent.exists():
        return HUB + source
    return str(path.resolve() if path.is_file() or path.is_dir() else path.absolute())


def files_of(source: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        visible = (
            each for each in path.rglob("*") if not re.search(r"(^|/)[._]", str(each.relative_to(path)))
        )
        files = [each for each in visible if _DATA_FILE.search(each.name) and each.name not in _NOT_ROWS]
    elif not path.exists() and re.search(r"[*?]", source):
        files = [Path(each) for each in glob.glob(source, recursive=True) if Path(each).is_file()]  # noqa: PTH207
    else:
        return [path]
    if not files:
        raise UserError(f"{source}: has no JSON Lines, JSON, Parquet, CSV or TSV file.")
    if all(any(each.name.startswith(split) for each in files) for split in ("train", "test")):
        log.warning("this takes both the train and the test files", data=source)
    return sorted(files)
