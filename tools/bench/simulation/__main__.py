"""usage: python -m tools.bench.simulation [sizes] [ideas] [order] [stragglers]

With no argument it prints every table.
"""

import statistics
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import NamedTuple, get_args

from areal_bus.config.schema import Stragglers
from tools.bench.simulation.bounds import allowed_by_staleness, always_busy
from tools.bench.simulation.hardware import Job, larger_model
from tools.bench.simulation.synchronous import synchronous_rate
from tools.bench.simulation.systems import Asynchronous, Ideas, Outcome

PAPER = {0: 27_100, 1: 47_800, 16: 52_000}  # tokens a second on 8 GPUs, by η
SIZES = (8, 32, 128, 512)
TIMED_STEPS = 20  # a multiple of η + 1, the period with which the steps' times vary
NONE = Ideas(frees_slots=False, spreads=False, moves=False)  # as in the paper, to which the model is fitted
DEFAULT = Ideas()
LENDING = Ideas(lends=True)
REBALANCING = Ideas(lends=True, changes_the_split=True)


class Case(NamedTuple):
    job: Job
    gpus: int
    ideas: Ideas
    bound: int = 4
    stragglers: Stragglers = "wait"
    ranks: int | None = None  # a quarter of the GPUs


def simulate(case: Case) -> Outcome:
    job, gpus, ideas, bound, stragglers, ranks = case
    ranks = ranks or gpus // 4
    return Asynchronous(job, gpus - ranks, ranks, bound, stragglers, ideas).run(bound + 2, TIMED_STEPS)


def simulate_all(cases: Iterable[Case]) -> list[Outcome]:
    """The last are the largest, and so start first."""
    with ProcessPoolExecutor() as pool:
        return list(pool.map(simulate, list(cases)[::-1]))[::-1]


def papers_rate(job: Job, bound: int) -> float:
    return Asynchronous(job, 6, 2, bound, "keep", NONE).run(bound + 2, 2 * bound + 6).tokens_per_s


def calibrate(job: Job) -> Job:
    """The trainer limits η = 16, and both phases add up at η = 0. That leaves η = 1 as the check."""

    def fit(with_efficiency: Callable[[float], Job], bound: int) -> Job:
        low, high = 0.05, 1.0
        for _ in range(9):
            middle = (low + high) / 2
            too_slow = papers_rate(with_efficiency(middle), bound) < PAPER[bound]
            low, high = (middle, high) if too_slow else (low, middle)
        return with_efficiency(high)

    trains = fit(lambda efficiency: replace(job, train_efficiency=efficiency, decode_efficiency=1), 16)
    return fit(lambda efficiency: replace(trains, decode_efficiency=efficiency), 0)


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def header(*cells: object) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def sizes(job: Job, with_each_idea_off: bool) -> None:
    """A first run finds the split. A second starts with it, so that every row is timed on the same tasks."""
    plain = [synchronous_rate(job, gpus, 3) for gpus in SIZES]
    searches = simulate_all(Case(job, gpus, REBALANCING) for gpus in SIZES)
    settled = [search.ranks[-1] for search in searches]
    found = simulate_all(Case(job, gpus, LENDING, ranks=settled[n]) for n, gpus in enumerate(SIZES))
    header(
        "GPUs", "Synchronous", "Ours", "From ¾", "Ranks", "Always busy", "Were swaps free", "By η", "Moves"
    )
    for gpus, rate, ours, search in zip(SIZES, plain, found, searches, strict=True):
        timed = ours.timed_lengths
        rates = ours.tokens_per_s, search.over_a_run
        bounds = always_busy(job, timed, gpus), always_busy(job, timed, gpus, counts_swaps=False)
        ratios = [value / rate for value in (*rates, *bounds, allowed_by_staleness(job, timed, gpus, 4))]
        moves = f"{ours.moves / len(ours.trained_lengths):.0%}"
        row(gpus, f"{rate / 1e3:.0f}k", *ratios[:2], search.ranks, *ratios[2:], moves)
    if with_each_idea_off:
        each_idea_off(job, plain, settled)


def each_idea_off(job: Job, plain: list[float], settled: list[int]) -> None:
    """All but the last three rows keep the split at which the run settled."""
    rows = {
        "Freeing each slot": (replace(LENDING, frees_slots=False), settled),
        "Spreading groups": (replace(LENDING, spreads=False), settled),
        "Moving answers": (replace(LENDING, moves=False), settled),
        "Lending": (DEFAULT, settled),
        "Changing the split": (LENDING, None),
        "Both of those, as by default": (DEFAULT, None),
        "Everything": (NONE, None),
    }
    header("Switched off", *(f"{gpus} GPUs" for gpus in SIZES))
    for name, (ideas, ranks) in rows.items():
        found = simulate_all(
            Case(job, gpus, ideas, ranks=ranks[n] if ranks else None) for n, gpus in enumerate(SIZES)
        )
        row(name, *(ours.tokens_per_s / rate for ours, rate in zip(found, plain, strict=True)))


def order(job: Job) -> None:
    """In a second epoch, on 8 GPUs, with batches that do not fit into the engines at once."""
    jobs = {
        "1.5B, median 7,000": (replace(job, batch_size=128), 2),
        "7B, median 1,500": (larger_model(job), 4),
    }
    header("Longest first, over the data's order", "η = 0", "η = 1", "η = 4", "Trained lengths, at least")
    for name, (own, ranks) in jobs.items():
        cases = product((0, 1, 4), (replace(DEFAULT, knows_lengths=True), DEFAULT))
        found = simulate_all(Case(own, 8, ideas, bound, ranks=ranks) for bound, ideas in cases)
        pairs = list(zip(found[::2], found[1::2], strict=True))
        lengths = [
            statistics.fmean(on.trained_lengths) / statistics.fmean(off.trained_lengths) for on, off in pairs
        ]
        row(name, *(on.tokens_per_s / off.tokens_per_s for on, off in pairs), min(lengths))


def stragglers(job: Job) -> None:
    header("η", "Stragglers", "Tokens/s", "Largest lag", "Groups dropped", "Mean length")
    cases = [Case(job, 512, DEFAULT, bound, rule) for bound, rule in product((1, 4), get_args(Stragglers))]
    for case, found in zip(cases, simulate_all(cases), strict=True):
        dropped = found.dropped / (found.dropped + len(found.trained_lengths) / job.group_size)
        rate, length = f"{found.tokens_per_s / 1e3:.0f}k", round(statistics.fmean(found.trained_lengths))
        row(case.bound, case.stragglers, rate, found.largest_lag, f"{dropped:.0%}", length)


def main(tables: set[str]) -> None:
    if tables - {"sizes", "ideas", "order", "stragglers"}:
        sys.exit(__doc__)
    small = calibrate(Job())
    print("Every figure is simulated.")
    print(f"fitted: {small.train_efficiency:.2%} of FLOPs, {small.decode_efficiency:.2%} of bandwidth")
    for bound, published in PAPER.items():
        print(f"η = {bound}: {papers_rate(small, bound):.0f} tokens/s; the paper has {published}")
    large = replace(small, batch_size=512, longest=27_648, median=7000)
    if tables & {"sizes", "ideas"}:
        sizes(large, "ideas" in tables)
    if "order" in tables:
        order(large)
    if "stragglers" in tables:
        stragglers(large)


if __name__ == "__main__":
    main(set(sys.argv[1:]) or {"ideas", "order", "stragglers"})
