"""The paper's ablation of staleness, on a task on which synchronous training is still improving at the end.

usage: python -m tools.bench.staleness [PLOT.png] [--parts rates grid control bus] [--results FILE]
"""

import argparse
import json
import logging
import shutil
import statistics
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import structlog
from matplotlib.figure import Figure

from tests.support.runs import Run, scratch_run
from tools.bench import hidden_order
from tools.bench.staleness_runs import SCORE_EVERY, Curves, in_one_process, make_start, through_the_bus

BOUNDS, STEPS, LAST_STEPS = (1, 4, 16, 64), 320, 64
SEEDS, TUNING_SEED = range(3), 100
RATES = (1e-4, 1.4e-4, 2e-4, 2.8e-4, 4e-4)
ARMS = {
    "naive": "algorithm.correction=naive",
    "decoupled": "algorithm.preset=grpo",
    "tapered": "algorithm.preset=tapered_grpo",
}


class Case(NamedTuple):
    """The defaults are the synchronous run. It serves every arm, because with no lag they are one formula."""

    bound: int = 0
    arm: str = "decoupled"
    seed: int = 0
    lr: float = 2e-4
    halves_negatives: bool = False
    uses_the_bus: bool = False

    @property
    def settings(self) -> list[str]:
        halved = [f"algorithm.advantage={hidden_order.__file__}:negatives_halved"]
        return [
            f"seed={self.seed}",
            f"staleness.max={self.bound}",
            f"train={{steps: {STEPS}, batch_size: 16, minibatches: 4, lr: {self.lr}}}",
            f"rollout={{group_size: 8, max_new_tokens: {hidden_order.LENGTH}}}",
            ARMS[self.arm],
            *(halved if self.halves_negatives else []),
        ]


class Results:
    """Runs each case once. With a file, each result is added to it, and those that it holds are reused."""

    def __init__(self, template: Run, file: Path | None) -> None:
        self._template, self._file = template, file
        self._model = make_start(template.home / "start")
        lines = file.read_text().splitlines() if file and file.exists() else []
        self._curves: dict[Case, Curves] = {Case(**case): curves for case, curves in map(json.loads, lines)}

    def of(self, case: Case, seeds: Sequence[int]) -> list[Curves]:
        return [self._run(case._replace(seed=seed)) for seed in seeds]

    def _run(self, case: Case) -> Curves:
        if case not in self._curves:
            run = Run(self._template.command, self._template.home / "case", self._model)
            curves = (through_the_bus if case.uses_the_bus else in_one_process)(run, case.settings)
            shutil.rmtree(run.home)
            self._curves[case] = curves
            if self._file:
                with self._file.open("a") as file:
                    print(json.dumps([case._asdict(), curves]), file=file)
        return self._curves[case]


def ends(runs: list[Curves], score: str = "accuracy") -> list[float]:
    return [100 * curves[score][-1] for curves in runs]


def with_error(values: Sequence[float], sign: str = "") -> str:
    """The mean, and its standard error."""
    return f"{statistics.fmean(values):{sign}.1f} ± {statistics.stdev(values) / len(values) ** 0.5:.1f}"


def against(runs: list[Curves], synchronous: list[Curves], score: str = "accuracy") -> str:
    """The mean, and the difference seed by seed, since a seed fixes the order of the tasks."""
    differences = np.subtract(ends(runs, score), ends(synchronous, score)).tolist()
    return f"{statistics.fmean(ends(runs, score)):.1f} ({with_error(differences, '+')})"


def lags(runs: list[Curves]) -> str:
    mean = statistics.fmean(lag for curves in runs for lag in curves["lag_mean"])
    return f"{mean:.1f}, {max(lag for curves in runs for lag in curves['lag_max'])}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def rates(results: Results) -> None:
    scores = [ends(results.of(Case(lr=lr), [TUNING_SEED]))[0] for lr in RATES]
    header = ["Learning rate", *(f"{lr * 1e4:g}e-4" for lr in RATES)]
    print_table(header, [["Accuracy at η = 0", *(f"{score:.1f}" for score in scores)]])


def grid(results: Results) -> None:
    synchronous = results.of(Case(), SEEDS)
    scores = 100 * np.array([curves["accuracy"] for curves in synchronous])
    gains = scores[:, -1] - scores[:, -1 - LAST_STEPS // SCORE_EVERY]
    print(f"η = 0 starts at {scores[0, 0]:.1f}.")
    print(f"It gains {with_error(gains.tolist())} in the last {LAST_STEPS} steps.\n")
    for score in ("accuracy", "greedy"):
        rows = [[0, lags(synchronous), *[with_error(ends(synchronous, score))] * len(ARMS)]]
        for bound in BOUNDS:
            by_arm = [results.of(Case(bound, arm), SEEDS) for arm in ARMS]
            lag = lags([curves for runs in by_arm for curves in runs])
            rows.append([bound, lag, *(against(runs, synchronous, score) for runs in by_arm)])
        print_table([f"η ({score})", "Lag, mean and largest", *ARMS], rows)


def control(results: Results) -> None:
    """Tapering gives bad answers less weight. This asks what that alone is worth, with and without lag."""
    arms, case = ("decoupled", "tapered"), Case(halves_negatives=True)
    synchronous = results.of(case, SEEDS)
    stale = [against(results.of(case._replace(bound=16, arm=arm), SEEDS), synchronous) for arm in arms]
    header = ["Negative advantages", "η = 0", *(f"{arm}, η = 16" for arm in arms)]
    print_table(header, [["halved", with_error(ends(synchronous)), *stale]])


def bus(results: Results) -> None:
    rows = []
    for case in (Case(), Case(16, "decoupled"), Case(16, "tapered")):
        runs = results.of(case._replace(uses_the_bus=True), SEEDS[:1])
        rows.append([case.bound, case.arm, lags(runs), f"{ends(runs)[0]:.1f}"])
    print_table(["η", "Correction", "Lag, mean and largest", "Accuracy"], rows)


def plot(results: Results, target: Path) -> None:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    panels = figure.subplots(1, len(BOUNDS), sharey=True)
    steps = np.arange(0, STEPS + 1, SCORE_EVERY)
    for (panel, bound), arm in product(zip(panels, BOUNDS, strict=True), (*ARMS, None)):
        runs = results.of(Case(bound, arm) if arm else Case(), SEEDS)
        scores = 100 * np.array([curves["accuracy"] for curves in runs])
        (line,) = panel.plot(steps, scores.mean(0), "-" if arm else "k--", label=arm or "η = 0")
        panel.fill_between(steps, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.15)
        panel.set(title=f"η = {bound}", xlabel="step")
    panels[0].set(ylabel="accuracy, %")
    panels[-1].legend()
    figure.savefig(target, dpi=90)


PARTS: dict[str, Callable[[Results], None]] = {part.__name__: part for part in (rates, grid, control, bus)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, default=Path("staleness.png"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--results", type=Path, help="keeps each run's result, so that a second call goes on")
    arguments = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.INFO))
    with scratch_run() as template:
        results = Results(template, arguments.results)
        for name in arguments.parts:
            PARTS[name](results)
        if "grid" in arguments.parts:
            plot(results, arguments.plot)
