"""The report's curves. Each chart has every run in it."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from areal_bus.observe.report.runs import Run
from areal_bus.observe.text import one_line
from areal_bus.records import JsonObject

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name is a $
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_SMOOTHING = 20  # a curve's running mean covers 1/20 of its steps
_DASHES = ("-", "--", ":", "-.")


class Chart(NamedTuple):
    title: str
    image: str  # a data: URL. Being an image, it cannot inject markup into the page.


def as_image(figure: Figure, kind: str) -> str:
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=144, metadata={"Creator" if kind == "svg" else "Software": None})
    media_type = "image/svg+xml" if kind == "svg" else f"image/{kind}"
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"


def charts(runs: Sequence[Run]) -> Iterator[Chart]:
    drawings: dict[str, Callable[[Axes, Run, int], None]] = {
        "Reward": partial(_curve, lambda row: row["reward_mean"]),
        "Held-out accuracy, with its standard error": _accuracy,
        "Reward against time": partial(_curve, lambda row: row["reward_mean"], timed=True),
        "Answer length in tokens: mean, and longest dotted": _lengths,
        "Paths in an answer": _paths,
        "Trained tokens by lag": partial(_lags, len(runs)),
        "Response tokens a second": _throughput,
        "Entropy": partial(_curve, lambda row: row.get("entropy")),
        "Gradient norm": partial(_curve, lambda row: row.get("grad_norm")),
    }
    for title, draw in drawings.items():
        with matplotlib.rc_context(STYLE):
            axes = Figure(figsize=(5, 2.9)).subplots()
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(axis="y")
            for index, run in enumerate(runs):
                draw(axes, run, index)
            if len(axes.get_legend_handles_labels()[0]) > 1:
                axes.legend()
            if axes.has_data():
                yield Chart(title, as_image(axes.figure, "svg"))  # type: ignore[arg-type]


def _label(*names: str) -> str:
    return " " + one_line(": ".join(names))  # matplotlib hides a label that starts with an underscore


def _curve(
    metric: Callable[[JsonObject], float | None], axes: Axes, run: Run, index: int, timed: bool = False
) -> None:
    """A long run's steps are drawn faintly, under their running mean."""
    if not (rows := [row for row in run.metrics if metric(row) is not None]):
        return
    positions = [row["elapsed_s"] / 60 if timed else row["step"] for row in rows]
    values = np.array([metric(row) for row in rows], float)
    if (window := len(rows) // _SMOOTHING) > 1:
        axes.plot(positions, values, color=f"C{index}", alpha=0.25, linewidth=0.8)
        values = _running_sums(values, window) / _running_sums(np.ones_like(values), window)
    axes.plot(positions, values, color=f"C{index}", marker="." if window < 2 else "", label=_label(run.name))
    if timed:
        axes.set_xlabel("minutes")
        axes.xaxis.set_major_locator(MaxNLocator())


def _running_sums(values: Sequence[float] | np.ndarray, window: int) -> np.ndarray:
    return np.convolve(values, np.ones(window))[: len(values)]


def _accuracy(axes: Axes, run: Run, index: int) -> None:
    for order, (name, rows) in enumerate(run.evaluations.items()):
        steps, values, errors = ([row[key] or 0 for row in rows] for key in ("step", "accuracy", "stderr"))
        style = f"C{index % 10}o{_DASHES[order % len(_DASHES)]}"
        axes.errorbar(steps, values, errors, fmt=style, markersize=3, capsize=2, label=_label(run.name, name))


def _lengths(axes: Axes, run: Run, index: int) -> None:
    if run.metrics:
        _curve(lambda row: row["response_tokens"] / row["samples"], axes, run, index)
        steps, longest = ([row.get(key, np.nan) for row in run.metrics] for key in ("step", "length_max"))
        axes.plot(steps, longest, ":", color=f"C{index}")
        axes.update_datalim([(1, 0)])


def _paths(axes: Axes, run: Run, index: int) -> None:
    if any(row.get("paths_mean", 1) > 1 for row in run.metrics):
        _curve(lambda row: row.get("paths_mean"), axes, run, index)


def _lags(runs: int, axes: Axes, run: Run, index: int) -> None:
    tokens: Counter[int] = Counter()
    for row in run.metrics:
        tokens.update({int(lag): count for lag, count in row.get("tokens_by_lag", {}).items()})
    if tokens:
        positions = [lag + 0.8 * ((index + 0.5) / runs - 0.5) for lag in tokens]
        shares = [count / tokens.total() for count in tokens.values()]
        axes.bar(positions, shares, 0.8 / runs, color=f"C{index}", label=_label(run.name))
        axes.set_xlabel("lag")
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _throughput(axes: Axes, run: Run, index: int) -> None:
    """Steps come in bursts, so each point covers several. The first step's time is mostly start-up."""
    if rows := run.metrics[1:]:
        window, seconds = max(len(rows) // _SMOOTHING, 3), np.diff([row["elapsed_s"] for row in run.metrics])
        tokens = _running_sums([row["response_tokens"] for row in rows], window)
        rates = tokens / np.maximum(_running_sums(seconds, window), 1e-3)
        axes.plot([row["step"] for row in rows], rates, color=f"C{index}", label=_label(run.name))
        axes.update_datalim([(2, 0)])
