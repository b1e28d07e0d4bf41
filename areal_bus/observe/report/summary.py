"""The tables at the top of a report: a row for each run, and one for each config that has several seeds."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from areal_bus.observe.report.runs import Run
from areal_bus.observe.report.variants import Variant, seed_count
from areal_bus.observe.text import duration
from areal_bus.records import JsonObject

_LAST = 5  # steps that a headline figure is averaged over
_HELD_OUT = "accuracy", "loss"
Cells = dict[str, str]


def run_summary(run: Run) -> Cells:
    cells = {"State": run.status.state, "Steps": f"{len(run.metrics)} of {run.status.steps}"}
    if parent := run.info.parent:
        cells["Branch of"] = f"{Path(parent.path).name}, from step {parent.step}"
    if run.metrics:
        seconds = run.metrics[-1]["elapsed_s"]
        tokens = sum(row["response_tokens"] for row in run.metrics)
        cells |= {"Time": duration(seconds), "Tokens a second, with start-up": f"{tokens / seconds:,.0f}"}
        for title, value in _last_figures(run, len(run.metrics)).items():
            cells[f"{title}, last {_LAST} steps"] = f"{value:.3f}"
        if not run.is_supervised and (lags := _given(run.metrics, "staleness_max")):
            cells["Greatest lag"] = str(max(lags))
    for name, figure in product(run.evaluations, _HELD_OUT):
        if values := list(run.held_out(name, figure).values()):
            before = f"{values[0]:.3f} → " if len(values) > 1 else ""
            cells[f"{figure.title()} on {name}"] = f"{before}{values[-1]:.3f}"
    return cells


def seeds_summary(variant: Variant) -> Cells:
    """Seeds are compared at a step that they have all reached. One that has no figure yet is left out."""
    cells = {"Seeds": seed_count(variant.runs)}
    if runs := [run for run in variant.runs if run.metrics]:
        step = min(len(run.metrics) for run in runs)
        seconds = [run.metrics[step - 1]["elapsed_s"] for run in runs]
        cells["Steps that all reached"] = f"{step}{_if_fewer(runs, variant)}"
        cells["Seconds to there"] = _mean_and_spread(seconds, ",.1f")
        figures = [_last_figures(run, step) for run in runs]
        for title in figures[0]:
            if all(title in found for found in figures):
                values = [found[title] for found in figures]
                cells[f"{title}, last {_LAST} of those steps"] = _mean_and_spread(values)
    sets = dict.fromkeys(name for run in variant.runs for name in run.evaluations)
    for name, figure in product(sets, _HELD_OUT):
        if runs := [run for run in variant.runs if run.held_out(name, figure)]:
            lines = _before_and_after([run.held_out(name, figure) for run in runs])
            cells[f"{figure.title()} on {name}"] = "\n".join(
                line + _if_fewer(runs, variant) for line in lines
            )
    return cells


def _before_and_after(by_step: Sequence[dict[int, float]]) -> Iterator[str]:
    shared = sorted(set.intersection(*map(set, by_step)))
    for step in dict.fromkeys(shared[:1] + shared[-1:]):
        yield f"{_mean_and_spread([found[step] for found in by_step])} at step {step}"
    ends = [max(found) for found in by_step]
    if min(ends) < max(ends):
        last = _mean_and_spread([found[max(found)] for found in by_step])
        yield f"{last} at each seed's last\nevaluation, steps {min(ends)} to {max(ends)}"


def _last_figures(run: Run, steps: int) -> dict[str, float]:
    names = {"Reward": "reward_mean", "KL from the teacher": "teacher_kl"}
    names |= {"Loss": "loss"} if run.is_supervised else {}
    found = {title: _given(run.metrics[:steps][-_LAST:], name) for title, name in names.items()}
    return {title: sum(values) / len(values) for title, values in found.items() if values}


def _given(rows: Sequence[JsonObject], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]


def _mean_and_spread(values: Sequence[float], style: str = ".3f") -> str:
    mean = format(statistics.mean(values), style)
    return f"{mean} ± {statistics.stdev(values):{style}}" if len(values) > 1 else mean


def _if_fewer(runs: Sequence[Run], variant: Variant) -> str:
    return "" if len(runs) == len(variant.runs) else f" ({seed_count(runs)})"
