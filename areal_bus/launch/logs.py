"""A role's log file, which cannot fill the disk."""

from pathlib import Path

MAX_BYTES = 64 << 20


def append(log: Path, data: bytes) -> None:
    """A full log replaces NAME.1. The folder is never made, because it may have been moved."""
    if log.exists() and log.stat().st_size + len(data) > MAX_BYTES:
        log.replace(log.with_name(f"{log.name}.1"))
    with log.open("ab") as file:
        file.write(data)
