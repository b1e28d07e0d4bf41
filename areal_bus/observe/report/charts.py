"""Drawing the report's charts. Each has every run in it, and a config's seeds share a colour."""

import base64
import io
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, MaxNLocator, PercentFormatter

from areal_bus.observe.report.curves import Curve, band
from areal_bus.observe.report.plots import (
    Line,
    Plot,
    figure_plots,
    main_plots,
    smoothing_window,
    source_plots,
)
from areal_bus.observe.report.runs import Run
from areal_bus.observe.report.variants import Variant, seed_count
from areal_bus.observe.text import one_line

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
_WIDTH, _HEIGHT, _LEGEND_LINE = 5, 2.9, 0.18  # inches
_LEGEND_WIDTH = 72  # characters
_MOST_CHARTS = 40  # in a section. A reward may make up any number of figures.
_MOST_MARKERS = 40
_DASHES = ("-", "--", "-.")  # for when the ten colours are used up


class Chart(NamedTuple):
    title: str
    image: str  # a data: URL. Being an image, it cannot inject markup into the page.
    has_bars: bool = False  # of one run's standard error


def as_image(figure: Figure, kind: str) -> str:
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=144, metadata={"Creator" if kind == "svg" else "Software": None})
    media_type = "image/svg+xml" if kind == "svg" else f"image/{kind}"
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"


class Section(NamedTuple):
    heading: str
    charts: list[Chart]
    left_out: list[str]  # the titles of those beyond the limit


class _Series(NamedTuple):
    label: str
    line: Line
    colour: int
    runs: list[Run]  # those of one variant that have any points
    curves: list[Curve]


def sections(variants: Sequence[Variant]) -> Iterator[Section]:
    runs = [run for variant in variants for run in variant.runs]
    window = smoothing_window(runs)
    parts = {"Curves": main_plots, "Rewards and their figures": figure_plots, "Sources": source_plots}
    for heading, plots in parts.items():
        found = list(_with_series(plots(runs), variants))
        with matplotlib.rc_context(STYLE):
            charts = [_chart(plot, series, window) for plot, series in found[:_MOST_CHARTS]]
            if plots is main_plots:
                charts += _lag_charts(variants)
        if charts:
            yield Section(heading, charts, [plot.title for plot, _ in found[_MOST_CHARTS:]])


def _with_series(plots: Iterable[Plot], variants: Sequence[Variant]) -> Iterator[tuple[Plot, list[_Series]]]:
    """Colours stand for configs if there are several, and each source or set then has a chart of its own."""
    for plot in plots:
        if len(variants) > 1 and len(plot.lines) > 1:
            apart = [
                plot._replace(title=f"{plot.title}: {name}", lines={name: line})
                for name, line in plot.lines.items()
            ]
            yield from _with_series(apart, variants)
        elif series := list(_series(plot, variants)):
            yield plot, series


def _series(plot: Plot, variants: Sequence[Variant]) -> Iterator[_Series]:
    for index, variant in enumerate(variants):
        for order, (name, line) in enumerate(plot.lines.items()):
            curves = {run: curve for run in variant.runs if (curve := line.read(run)).values.size}
            if curves:
                label = _label(variant.label if len(variants) > 1 else name, variant, list(curves))
                yield _Series(label, line, index + order, list(curves), list(curves.values()))


def _label(name: str, variant: Variant, runs: Sequence[Run]) -> str:
    if len(variant.runs) > 1:
        name = f"{name} ({seed_count(runs)})" if name else seed_count(runs)
    # The space is there because matplotlib hides a label that starts with an underscore.
    return " " + textwrap.fill(one_line(name), _LEGEND_WIDTH, break_on_hyphens=False) if name else ""


def _chart(plot: Plot, all_series: Sequence[_Series], window: int) -> Chart:
    axes, unit = _axes("step"), 1
    if plot.against == "elapsed_s":
        longest = max(curve.positions[-1] for series in all_series for curve in series.curves)
        name, unit = ("seconds", 1) if longest < 1200 else ("minutes", 60)
        axes.set_xlabel(name)
        axes.xaxis.set_major_locator(AutoLocator())
    for series in all_series:
        curves = [Curve(curve.positions / unit, curve.values) for curve in series.curves]
        style: dict[str, Any] = {"color": f"C{series.colour % 10}"}
        smoothed = [curve.smoothed(window) if plot.smooth else curve for curve in curves]
        dashes = _DASHES[series.colour // 10 % len(_DASHES)]
        main: dict[str, Any] = {"label": series.label, "linestyle": dashes, **style}
        if len(curves) > 1:
            _draw_seeds(axes, smoothed, style, main)
        elif series.line.error:
            errors = series.line.error(series.runs[0]).values
            axes.errorbar(*curves[0], errors, marker="o", markersize=3, capsize=2, **main)
        else:
            if plot.smooth and window > 1:
                axes.plot(*curves[0], alpha=0.25, linewidth=0.8, **style)
            axes.plot(*smoothed[0], marker=_marker(curves[0]), **main)
        if series.line.dotted:
            for run in series.runs:
                axes.plot(*series.line.dotted(run), ":", linewidth=1, **style)
    if plot.from_zero:
        axes.update_datalim([(all_series[0].curves[0].positions[0], 0)])
    has_bars = any(series.line.error and len(series.runs) == 1 for series in all_series)
    return _finished(plot.title, axes)._replace(has_bars=has_bars)


def _draw_seeds(axes: Axes, curves: Sequence[Curve], style: dict[str, Any], main: dict[str, Any]) -> None:
    for curve in curves:
        axes.plot(*curve, alpha=0.45, linewidth=0.6, marker=_marker(curve), markersize=3, **style)
    positions, mean, deviation = band(curves)
    axes.fill_between(positions, mean - deviation, mean + deviation, alpha=0.18, linewidth=0, **style)
    if positions.size == 1:  # where a line and a band would have no length
        axes.errorbar(positions, mean, deviation, marker="o", markersize=4, **style)
    axes.plot(positions, mean, linewidth=2, **main)


def _marker(curve: Curve) -> str:
    return "." if curve.values.size < _MOST_MARKERS else ""


def _lag_charts(variants: Sequence[Variant]) -> Iterator[Chart]:
    axes = _axes("lag")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    for index, variant in enumerate(variants):
        tokens: Counter[int] = Counter()
        runs = [run for run in variant.runs if run.metrics and not run.is_supervised]
        for row in (row for run in runs for row in run.metrics):
            tokens.update({int(lag): count for lag, count in (row.get("tokens_by_lag") or {}).items()})
        if tokens:
            positions = [lag + 0.8 * ((index + 0.5) / len(variants) - 0.5) for lag in tokens]
            shares = [count / tokens.total() for count in tokens.values()]
            label = _label(variant.label if len(variants) > 1 else "", variant, runs)
            axes.bar(positions, shares, 0.8 / len(variants), color=f"C{index % 10}", label=label)
    if axes.has_data():
        yield _finished("Trained tokens by lag", axes)


def _axes(x_label: str) -> Axes:
    axes = Figure(figsize=(_WIDTH, _HEIGHT)).subplots()
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    return axes


def _finished(title: str, axes: Axes) -> Chart:
    """The legend goes underneath, where long labels hide no curve."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(_LEGEND_WIDTH // (max(map(len, labels)) + 8), 1)
        lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
        figure.set_figheight(_HEIGHT + _LEGEND_LINE * lines)
        figure.legend(loc="outside lower left", ncols=columns, fontsize=8)
    return Chart(title, as_image(figure, "svg"))
