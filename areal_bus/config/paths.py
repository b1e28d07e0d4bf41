"""Telling a data set's name from a path, so that a config means the same in any working folder."""

import re
from pathlib import Path

from areal_bus import extensions

DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}")


def names_a_task_source(source: str) -> bool:
    return source.startswith(tuple(f"{name}:" for name in extensions.names("task source")))


def absolute_source(source: str) -> str:
    """Rename a data source so that a process in another working folder finds it too."""
    if names_a_task_source(source):
        return source
    path = Path(source).expanduser()
    if _HUB_NAME.fullmatch(source) and not DATA_FILE.search(source) and not path.parent.exists():
        return f"hf:{source}"
    return str(path.resolve() if path.is_file() or path.is_dir() else path.absolute())
