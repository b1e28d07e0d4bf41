"""usage: python -m tools.bench.rebalance [ROUNDS]

Whole runs on four devices while answers grow, with fixed splits and with `cluster.rebalance`. The processes
and the model are real, but the model is tiny, and each process sleeps for as long as a device of its own
would work. So this measures the scheduling, and says nothing about a GPU's speed. A round's runs go side
by side, so that they meet the same load on the machine.
"""

import math
import sys

from tests.support.pacing import Pace, slow_down
from tests.support.processes import Command
from tests.support.runs import Run, questions, scratch_run, write_rows
from tools.bench.figures import spread

DEVICES, STEPS = 4, 120
PACE = Pace(step_s=3.0, cached_token_s=2e-3, first_length=4, growth=1 / 16)
SETTINGS = (
    *(f"train.steps={STEPS}", "train.batch_size=4", "rollout.max_new_tokens=64", "keep.weights=2"),
    *("bus.heartbeat_s=0.25", "train.lr=1e-9"),  # with no learning, every run has the same lengths
)


def never_change(pace: Pace) -> None:
    from areal_bus.controller import rebalancing

    rebalancing.first_guess_s = lambda *_: math.inf
    slow_down(pace)


def start(run: Run, ranks: int, rebalance: bool, changes: bool) -> Command:
    write_rows(run.data, questions(1000))
    split = f"train.ranks={ranks}", f"generator.workers={DEVICES - ranks}", f"cluster.rebalance={rebalance}"
    prepare = slow_down if changes else never_change, PACE
    training: Command = run.command("train", run.config, *SETTINGS, *split, prepare=prepare)
    return training


def result(run: Run, training: Command) -> tuple[float, list[str]]:
    """Trained tokens a second after the first step, and the changes."""
    assert training.wait(1800) == 0, training.err
    first, *rows = run.metrics()
    changes = split.changes if (split := run.status().split) else []
    seconds = rows[-1]["elapsed_s"] - first["elapsed_s"]
    described = [f"{change.describe()} ({change.lost_s} s)" for change in changes]
    return sum(row["response_tokens"] for row in rows) / seconds, described


def main(rounds: int) -> None:
    variants = {
        "1 rank, 3 generators": (1, False, False),
        "2 ranks, 2 generators": (2, False, False),
        "Lending alone, 1 rank": (1, True, False),
        "Lending alone, 2 ranks": (2, True, False),
        "Lending and changes, from 1 rank": (1, True, True),
    }
    rates: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        with scratch_run() as base:
            runs = [Run(base.command, base.home / name, base.settings["model"]) for name in variants]
            started = [start(run, *variant) for run, variant in zip(runs, variants.values(), strict=True)]
            for name, run, training in zip(variants, runs, started, strict=True):
                rate, changes = result(run, training)
                rates[name].append(rate)
                print(f"{name}: {rate:.0f}", *changes, sep="\n  ", file=sys.stderr, flush=True)
    print("| Split | Tokens/s |\n|---|---|")
    for name, found in rates.items():
        print(f"| {name} | {spread(found, 0)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
