"""The data files that a path, a folder or a pattern stands for."""

import glob
import re
from pathlib import Path

import structlog

from areal_bus.config.paths import DATA_FILE
from areal_bus.errors import UserError

log = structlog.get_logger()
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def files_of(source: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        visible = (
            each for each in path.rglob("*") if not re.search(r"(^|/)[._]", str(each.relative_to(path)))
        )
        files = [each for each in visible if DATA_FILE.search(each.name) and each.name not in _NOT_ROWS]
    elif not path.exists() and re.search(r"[*?]", source):
        files = [Path(each) for each in glob.glob(source, recursive=True) if Path(each).is_file()]  # noqa: PTH207
    else:
        return [path]
    if not files:
        raise UserError(f"{source}: has no JSON Lines, JSON, Parquet, CSV or TSV file.")
    if all(any(each.name.startswith(split) for each in files) for split in ("train", "test")):
        log.warning("this takes both the train and the test files", data=source)
    return sorted(files)
