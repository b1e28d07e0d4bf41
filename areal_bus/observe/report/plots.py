"""Which charts a report has, and the numbers in each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from areal_bus.observe.report.curves import Curve, Metric, running_sums
from areal_bus.observe.report.runs import Run
from areal_bus.records import JsonObject

_SMOOTHING = 20  # a curve's running mean covers 1/20 of the longest run's steps
_COUNTS = "share", "dropped", "grading_errors"
Reader = Callable[[Run], Curve]


class Line(NamedTuple):
    read: Reader
    error: Reader | None = None  # error bars, for a run that is not averaged with other seeds
    dotted: Reader | None = None


class Plot(NamedTuple):
    title: str
    lines: dict[str, Line]  # by the name of a source or a held-out set, or "" for the only one
    against: str = "step"  # or elapsed_s
    smooth: bool = True
    from_zero: bool = False


def smoothing_window(runs: Sequence[Run]) -> int:
    """One for all runs, because a running mean lags by half of its window."""
    return max(max(len(run.metrics) for run in runs) // _SMOOTHING, 1)


def main_plots(runs: Sequence[Run]) -> Iterator[Plot]:
    reward = methodcaller("get", "reward_mean")
    yield _training("Reward", reward)
    yield _accuracy("Held-out accuracy", runs, "step")
    yield _training("Reward against time", reward, "elapsed_s")
    yield _accuracy("Held-out accuracy against time", runs, "elapsed_s")
    yield _training("KL from the teacher", methodcaller("get", "teacher_kl"))
    yield Plot("Loss", {"": Line(_loss)})
    yield _held_out("Held-out loss", runs, "loss")
    mean_length = partial(_trained, "step", lambda row: row["response_tokens"] / row["samples"])
    lengths = Line(mean_length, dotted=partial(_trained, "step", methodcaller("get", "length_max")))
    yield Plot("Answer length in tokens: mean, and longest dotted", {"": lengths}, from_zero=True)
    if any((row.get("paths_mean") or 1) > 1 for run in runs for row in run.metrics):
        yield _training("Paths in an answer", methodcaller("get", "paths_mean"))
    yield Plot("Response tokens a second", {"": Line(_throughput)}, smooth=False, from_zero=True)
    yield _training("Entropy", methodcaller("get", "entropy"))
    yield _training("Gradient norm", methodcaller("get", "grad_norm"))
    yield _training("Load of the busiest expert, over the mean", methodcaller("get", "expert_load_max"))
    yield _training("Share of experts that got no token", methodcaller("get", "expert_unused_share"))
    rerouted = {"in any layer": "rerouted_token_share", "in a given layer": "rerouted_layer_share"}
    lines = {
        label: Line(partial(_trained, "step", methodcaller("get", name))) for label, name in rerouted.items()
    }
    yield Plot("Share of tokens routed otherwise than when sampled", lines, from_zero=True)


def figure_plots(runs: Sequence[Run]) -> Iterator[Plot]:
    """Each reward and figure, in training and then on the held-out sets."""
    evaluated = [row for run in runs for rows in run.evaluations.values() for row in rows]
    if any(row.get("reward_mean", row["accuracy"]) != row["accuracy"] for row in evaluated):
        yield _held_out("Held-out reward", runs, "reward_mean")
    for name in _names("reward/", [*(row for run in runs for row in run.metrics), *evaluated]):
        yield _training(name, methodcaller("get", name))
        yield _held_out(f"Held-out {name}", runs, name)


def source_plots(runs: Sequence[Run]) -> Iterator[Plot]:
    """Each has a line for every source, even an empty one, so that a source keeps its colour."""
    rows = [row for run in runs for row in run.metrics]
    names = {name: name.split("/", 2)[1:] for name in _names("source/", rows)}
    sources = dict.fromkeys(source for source, _ in names.values())
    nonzero = {metric for name, (_, metric) in names.items() if any(row.get(name) for row in rows)}
    for metric in ["reward_mean", "share", *sorted(nonzero - {"reward_mean", "share"})]:
        is_a_count = metric in _COUNTS
        lines = {name: Line(partial(_of_a_source, f"source/{name}/{metric}", is_a_count)) for name in sources}
        yield Plot(f"{metric} by source", lines, from_zero=is_a_count)


def _of_a_source(name: str, is_a_count: bool, run: Run) -> Curve:
    """A step's line omits a source that gave it no group. Its share of that step is 0, and not unknown."""
    rows = run.metrics if any(name in row for row in run.metrics) else []
    return Curve.of(rows, "step", methodcaller("get", name, 0 if is_a_count else None))


def _names(prefix: str, rows: Iterable[JsonObject]) -> list[str]:
    return sorted({name for row in rows for name in row if name.startswith(prefix)})


def _training(title: str, metric: Metric, against: str = "step") -> Plot:
    return Plot(title, {"": Line(partial(_trained, against, metric))}, against)


def _accuracy(title: str, runs: Sequence[Run], against: str) -> Plot:
    lines = {
        name: Line(
            partial(_evaluated, name, against, methodcaller("get", "accuracy")),
            error=partial(_evaluated, name, against, _standard_error),
        )
        for run in runs
        for name in run.evaluations
    }
    return Plot(title, lines, against, smooth=False)


def _standard_error(row: JsonObject) -> float | None:
    return None if row["accuracy"] is None else row["stderr"] or 0


def _held_out(title: str, runs: Sequence[Run], figure: str) -> Plot:
    sets, metric = (name for run in runs for name in run.evaluations), methodcaller("get", figure)
    return Plot(title, {name: Line(partial(_evaluated, name, "step", metric)) for name in sets}, smooth=False)


def _trained(against: str, metric: Metric, run: Run) -> Curve:
    return Curve.of(run.metrics, against, metric)


def _evaluated(name: str, against: str, metric: Metric, run: Run) -> Curve:
    return Curve.of(run.evaluations.get(name, []), against, metric)


def _loss(run: Run) -> Curve:
    """The loss of a run that learns from rewards says little of how well it learns, so it is not drawn."""
    rows = [] if run.config.algorithm.resolved.reward_weight else run.metrics
    return Curve.of(rows, "step", methodcaller("get", "loss"))


def _throughput(run: Run) -> Curve:
    """Steps come in bursts, so each point covers several. The first step's time is mostly start-up."""
    if not (rows := run.metrics[1:]):
        return Curve(np.empty(0), np.empty(0))
    window, seconds = max(len(rows) // _SMOOTHING, 3), np.diff([row["elapsed_s"] for row in run.metrics])
    tokens = running_sums([row["response_tokens"] for row in rows], window)
    rates = tokens / np.maximum(running_sums(seconds, window), 1e-3)
    return Curve(np.array([row["step"] for row in rows], float), rates)
