"""The quickstart's model, distilled from a teacher that has learned its task, beside plain GRPO.

usage: python -m tools.bench.distillation [FOLDER] [PLOT.png]

Runs that have finished in FOLDER are not repeated.
"""

import statistics
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import areal_bus
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows

SEEDS, EVERY = (0, 1, 2), 5
TEACHER = ["seed=100", "train.steps=60", "eval.every=20"]
Curve = list[tuple[int, float, float]]  # the step, the seconds until it was trained, and the accuracy


def train(folder: Path, settings: list[str]) -> Curve:
    areal_bus.train("quickstart", [f"output={folder}", *settings])
    run = RunFolder(folder)
    seconds = {row["step"]: row["elapsed_s"] for row in stored_rows(run.metrics)}
    return [(row["step"], seconds.get(row["step"], 0.0), row["accuracy"]) for row in stored_rows(run.evals)]


def table(curves: dict[str, list[Curve]]) -> None:
    print("| Step |", " | ".join(f"{side}: accuracy | {side}: seconds" for side in curves), "|")
    print("|---|" + "---|---|" * len(curves))
    for points in zip(*(zip(*seeds, strict=True) for seeds in curves.values()), strict=True):
        cells = [str(points[0][0][0])]
        for _, seconds, accuracies in (zip(*side, strict=True) for side in points):
            mean = statistics.fmean(accuracies)
            cells += [f"{mean:.2f} ({min(accuracies):.2f} to {max(accuracies):.2f})"]
            cells += [f"{statistics.fmean(seconds):.0f}"]
        print("|", " | ".join(cells), "|")


def plot(curves: dict[str, list[Curve]], teacher: float, target: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axis, (panel, label) in enumerate(zip(figure.subplots(1, 2), ("step", "seconds"), strict=True)):
        for side, seeds in curves.items():
            points = np.array(seeds)
            across, accuracies = points[..., axis].mean(0), points[..., 2]
            panel.plot(across, accuracies.mean(0), marker="o", label=side)
            panel.fill_between(across, accuracies.min(0), accuracies.max(0), alpha=0.15)
        panel.axhline(teacher, color="grey", linestyle=":", label="teacher")
        panel.set(xlabel=label, ylabel="held-out accuracy", ylim=(0, 1))
    panel.legend()
    figure.savefig(target, dpi=90)


if __name__ == "__main__":
    home = Path(sys.argv[1] if sys.argv[1:] else "runs/distillation")
    _, teacher_s, teacher_accuracy = train(home / "teacher", TEACHER)[-1]
    sides = {"GRPO": [], "Distilled": ["algorithm.preset=distill", f"teacher.model={home}/teacher/final"]}
    found: dict[str, list[Curve]] = {side: [] for side in sides}
    for seed in SEEDS:  # the sides take turns, so that a drift in the machine's speed meets both
        for side, own in sides.items():
            found[side].append(train(home / f"{side}-{seed}", [f"seed={seed}", f"eval.every={EVERY}", *own]))
    print(f"The teacher has an accuracy of {teacher_accuracy:.2f}, after {teacher_s:.0f} s of training.")
    table(found)
    plot(found, teacher_accuracy, Path(sys.argv[2] if sys.argv[2:] else "distillation.png"))
