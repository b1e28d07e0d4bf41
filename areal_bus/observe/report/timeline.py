"""What each worker did, and when."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from areal_bus.observe.report.charts import STYLE, as_image
from areal_bus.observe.report.runs import Run
from areal_bus.observe.text import one_line
from areal_bus.records import Activity, JsonObject
from areal_bus.store.lines import activity_rows

# In the order in which they are stacked, from the bottom of a worker's bar.
COLOURS: dict[Activity, str] = {
    "generating": "#0072b2",
    "evaluating": "#56b4e9",
    "swapping": "#d55e00",
    "fetching": "#7b3294",
    "grading": "#e69f00",
    "scoring": "#8c510a",
    "training": "#009e73",
    "saving": "#cc79a7",
    "loading": "#8c8c8c",
    "awaiting_rewards": "#f0e442",
    "awaiting_teacher": "#dfc27d",
    "idle": "#ececec",
}


def timeline(run: Run) -> str | None:
    """Draw a horizontal bar for each worker, coloured at each time by its shares of activities then."""
    by_worker: dict[str, list[JsonObject]] = {}
    for row in sorted(activity_rows(run.folder.activity), key=lambda row: row["role"]):
        by_worker.setdefault(row["worker"], []).append(row)
    if not by_worker:
        return None
    bar_inches = min(max(12 / len(by_worker), 0.1), 0.45)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10.2, min(1 + bar_inches * len(by_worker), 200)))
        axes = figure.subplots()
        for index, rows in enumerate(by_worker.values()):
            _draw_bar(axes, rows, -index)
        labels = [one_line(name.rpartition("-")[0]) for name in by_worker]
        ticks = [0.45 - index for index in range(len(by_worker))]
        axes.set_yticks(ticks, labels, fontsize=min(9, 60 * bar_inches))
        axes.set(xlabel="minutes", xlim=(0, None), ylim=(0.9 - len(by_worker), 1))
        seen = {activity for rows in by_worker.values() for row in rows for activity in row["seconds"]}
        shown = {name.replace("_", " "): colour for name, colour in COLOURS.items() if name in seen}
        key = [Patch(color=colour, label=label) for label, colour in shown.items()]
        figure.legend(
            handles=key, loc="outside upper center", ncols=len(key), columnspacing=1, handlelength=1
        )
        return as_image(figure, "png")  # with many workers, an SVG would take megabytes


def _draw_bar(axes: Axes, rows: list[JsonObject], floor: float) -> None:
    totals = np.array([sum(row["seconds"].values()) for row in rows])
    ends = np.array([row["elapsed_s"] for row in rows])
    edges = np.column_stack([ends - totals, ends]).ravel() / 60
    below = np.full(edges.shape, floor, float)
    for activity, colour in COLOURS.items():
        shares = np.array([row["seconds"].get(activity, 0) for row in rows]) / np.maximum(totals, 1e-9)
        if shares.any():
            above = below + 0.9 * shares.repeat(2)
            axes.fill_between(np.maximum.accumulate(edges), below, above, color=colour, linewidth=0)
            below = above
