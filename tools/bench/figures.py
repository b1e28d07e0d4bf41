"""What the benchmarks share."""

import statistics
from collections.abc import Iterable

STANDARD_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, and the range."""
    low, *_, high = listed = sorted([*values] * 2)
    return f"{statistics.median(listed):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(above: Iterable[float], below: Iterable[float]) -> str:
    """Round by round, so that a drift in the machine's speed cancels."""
    return spread(top / bottom for top, bottom in zip(above, below, strict=True))
