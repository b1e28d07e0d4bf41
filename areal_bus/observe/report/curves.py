"""The arithmetic of a chart: smoothing a curve, and the mean of several seeds' curves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from areal_bus.records import JsonObject

Numbers = NDArray[np.floating[Any]]
Metric = Callable[[JsonObject], float | None]


class Curve(NamedTuple):
    positions: Numbers  # steps or seconds, rising
    values: Numbers

    @classmethod
    def of(cls, rows: Iterable[JsonObject], position: str, metric: Metric) -> Self:
        """A row that lacks either number gives no point."""
        points = np.array([(row.get(position), metric(row)) for row in rows], float).reshape(-1, 2)
        points = points[np.isfinite(points).all(axis=1)]
        return cls(*points[np.argsort(points[:, 0], kind="stable")].T)

    def smoothed(self, window: int) -> "Curve":
        counts = running_sums(np.ones_like(self.values), window)
        return Curve(self.positions, running_sums(self.values, window) / counts)


class Band(NamedTuple):
    positions: Numbers
    mean: Numbers
    deviation: Numbers  # the sample standard deviation


def running_sums(values: Sequence[float] | Numbers, window: int) -> Numbers:
    return np.convolve(values, np.ones(window))[: len(values)]


def band(curves: Sequence[Curve]) -> Band:
    """The mean of two or more curves, each read off the straight lines between its own points.

    It covers only the range that they all cover. A mean of whichever are left would jump when a seed ends.
    """
    start, end = max(curve.positions[0] for curve in curves), min(curve.positions[-1] for curve in curves)
    positions = np.unique(np.concatenate([curve.positions for curve in curves]))
    positions = positions[(start <= positions) & (positions <= end)]
    values = np.array([np.interp(positions, *curve) for curve in curves])
    return Band(positions, values.mean(axis=0), values.std(axis=0, ddof=1))
