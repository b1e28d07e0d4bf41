"""The paper's ablation of staleness, on a tiny model, through the real bus.

usage: python -m tools.bench.staleness [PLOT.png]
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tests.support.processes import until
from tests.support.runs import Run, scratch_run, succeed, write_rows
from tools.bench import hidden_order

BOUNDS, SEEDS = (0, 1, 4, 16, 100), (0, 1, 2)
STEPS, GROUPS, LAST, LR = 150, 4, 20, 5e-4
ARMS = {
    "naive": "correction: naive",
    "decoupled": "correction: decoupled",
    "narrowing": "correction: naive, clip_decay: 0.95",
}
Case = tuple[int, str, int]
Curves = dict[Case, list[dict[str, Any]]]


def train(template: Run, case: Case) -> list[dict[str, Any]]:
    bound, arm, seed = case
    run = Run(template.command, template.home / f"{bound}-{arm}-{seed}", template.settings["model"])
    write_rows(run.data, [{"question": letter} for letter in hidden_order.ORDER])
    roles = [
        run.controller(
            f"seed={seed}",
            f"staleness.max={bound}",
            f"algorithm={{preset: grpo, {ARMS[arm]}}}",
            f"train={{steps: {STEPS}, batch_size: {GROUPS}, minibatches: 4, lr: {LR}}}",
            f"rollout={{group_size: 8, max_new_tokens: 5, workflow: '{hidden_order.__file__}:share_right'}}",
            "keep={rollouts: 1, weights: 1}",
        ),
        run.worker("generator"),
    ]
    until(lambda: run.status().ready_groups == (bound + 1) * GROUPS)  # so the buffer is full from the start
    succeed([*roles, run.worker("trainer")])
    metrics: list[dict[str, Any]] = run.metrics()
    return metrics


def table(curves: Curves) -> None:
    print("| η | Lag, mean and largest |", " | ".join(ARMS), "|\n|---|---|" + "---|" * len(ARMS))
    for bound in BOUNDS:
        late = [row for case, rows in curves.items() if case[0] == bound for row in rows[bound:]]
        lags = (
            statistics.fmean(row["staleness_mean"] for row in late),
            max(row["staleness_max"] for row in late),
        )
        cells = []
        for arm in ARMS:
            ends = [
                statistics.fmean(row["reward_mean"] for row in curves[bound, arm, seed][-LAST:])
                for seed in SEEDS
            ]
            cells.append(f"{statistics.fmean(ends):.2f} ({min(ends):.2f} to {max(ends):.2f})")
        print(f"| {bound} | {lags[0]:.1f}, {lags[1]} |", " | ".join(cells), "|")


def plot(curves: Curves, target: Path) -> None:
    figure = Figure(figsize=(13, 3), layout="constrained")
    panels = figure.subplots(1, len(BOUNDS), sharey=True)
    for (panel, bound), arm in product(zip(panels, BOUNDS, strict=True), ARMS):
        rewards = np.array([[row["reward_mean"] for row in curves[bound, arm, seed]] for seed in SEEDS])
        by_seed, steps = rewards.reshape(len(SEEDS), -1, 10).mean(-1), np.arange(5, STEPS, 10)
        panel.plot(steps, by_seed.mean(0), label=arm)
        panel.fill_between(steps, by_seed.min(0), by_seed.max(0), alpha=0.15)
        panel.set(title=f"η = {bound}", xlabel="step")
    panels[0].set(ylabel="reward")
    panels[-1].legend()
    figure.savefig(target, dpi=90)


if __name__ == "__main__":
    cases = list(product(BOUNDS, ARMS, SEEDS))
    with scratch_run() as template, ThreadPoolExecutor(2) as pool:
        curves = dict(zip(cases, pool.map(lambda case: train(template, case), cases), strict=True))
    table(curves)
    plot(curves, Path(sys.argv[1] if sys.argv[1:] else "staleness.png"))
