"""usage: python -m tools.bench.simulation"""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from areal_bus.config.schema import Stragglers
from tools.bench.simulation.hardware import Job
from tools.bench.simulation.systems import Asynchronous, Outcome, synchronous_rate

PAPER = {0: 27_100, 1: 47_800, 16: 52_000}  # tokens a second on 8 GPUs, by η
SHARES = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875)


def simulate(
    job: Job, gpus: int, bound: int, stragglers: Stragglers = "keep", share: float = 0.75
) -> Outcome:
    generators = round(gpus * share)
    return Asynchronous(job, generators, gpus - generators, bound, stragglers).run(bound + 2, 2 * bound + 6)


def calibrate(job: Job) -> Job:
    """The trainer limits η = 16, and both phases add up at η = 0. That leaves η = 1 as the check."""

    def fit(with_efficiency: Callable[[float], Job], bound: int) -> Job:
        low, high = 0.05, 1.0
        for _ in range(9):
            middle = (low + high) / 2
            too_slow = simulate(with_efficiency(middle), 8, bound).tokens_per_s < PAPER[bound]
            low, high = (middle, high) if too_slow else (low, middle)
        return with_efficiency(high)

    trains = fit(lambda efficiency: replace(job, train_efficiency=efficiency, decode_efficiency=1), 16)
    return fit(lambda efficiency: replace(trains, decode_efficiency=efficiency), 0)


def _rule(columns: int) -> str:
    return "\n|" + "---|" * columns


def main() -> None:
    small = calibrate(Job())
    print("Every figure is simulated.")
    print(f"fitted: {small.train_efficiency:.0%} of FLOPs, {small.decode_efficiency:.0%} of bandwidth")
    for bound, published in PAPER.items():
        print(
            f"η = {bound}: {simulate(small, 8, bound).tokens_per_s:.0f} tokens/s; the paper has {published}"
        )
    large = replace(small, batch_size=512, longest=27_648, median=7000)
    print("\n| GPUs | Synchronous | Ours, ¾ generating | Ours, best split | Best share |" + _rule(5))
    for gpus in (8, 32, 128, 512):
        plain = synchronous_rate(large, gpus, 3)
        ours = {share: simulate(large, gpus, 4, "wait", share).tokens_per_s for share in SHARES}
        best = max(ours, key=ours.__getitem__)
        print(
            f"| {gpus} | {plain / 1e3:.0f}k | {ours[0.75] / plain:.2f} | {ours[best] / plain:.2f} | {best} |",
            flush=True,
        )
    print("\n| η | Stragglers | Tokens/s | Largest lag | Groups dropped | Mean length |" + _rule(6))
    for bound in (1, 4):
        for stragglers in get_args(Stragglers):
            found = simulate(large, 512, bound, stragglers)
            dropped = found.dropped / (found.dropped + len(found.trained_lengths) / large.group_size)
            cells = f"{found.tokens_per_s / 1e3:.0f}k | {found.largest_lag} | {dropped:.0%}"
            print(
                f"| {bound} | {stragglers} | {cells} | {statistics.fmean(found.trained_lengths):.0f} |",
                flush=True,
            )


main()
