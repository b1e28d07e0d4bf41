"""An answer's versions travel as runs. They change only at a swap or a turn, but are a third of its bytes."""

from typing import Any

import numpy as np

from areal_bus.records import INT32

_TOKENS_PER_RUN = 16  # with fewer, nothing is gained


def shorten_versions(group: dict[str, Any]) -> None:
    """`group` is a dumped `Group`. Versions 3 3 3 4 become [[3, 3], [4, 1]], each version still as bytes."""
    for answer in group["answers"]:
        versions = np.frombuffer(answer["raw_versions"], INT32)
        changes = (versions[1:] != versions[:-1]).nonzero()[0]
        if (len(changes) + 1) * _TOKENS_PER_RUN <= len(versions):
            starts = [0, *(change + 1 for change in changes.tolist())]
            runs = zip(starts, [*starts[1:], len(versions)], strict=True)
            answer["raw_versions"] = [
                [versions[start : start + 1].tobytes(), end - start] for start, end in runs
            ]


def restore_versions(group: Any) -> None:
    """Raises ValueError, TypeError or KeyError for what `shorten_versions` cannot have made."""
    for answer in group["answers"]:
        if isinstance(runs := answer["raw_versions"], list):
            size = sum(len(version) * max(count, 0) for version, count in runs)
            if size != len(answer["raw_ids"]):
                raise ValueError("the ids and the versions differ in length")
            answer["raw_versions"] = b"".join([bytes.__mul__(version, count) for version, count in runs])
