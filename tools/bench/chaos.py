#!/usr/bin/env python3
"""Runs under seeded faults, each audited at its end. The faults of real processes need root.

usage: python -m tools.bench.chaos [--only processes|splits|files|simulated] [SEED...]

    processes   real processes of a tiny model are killed, frozen and cut off from the network
    splits      real processes are killed under `train`, while devices move between generating and training
    files       a real run is stopped, killed or finished, and then one of its files is damaged or removed
    simulated   the same damage, with the real coordinator, ledger and repair in one process. Answers move.
"""

import argparse
import random
from collections import Counter

from tests.controller.damaged_runs import damaged_run
from tests.controller.simulation import MOVING
from tests.support.chaos import FAULTS, ChangingSplit, Chaos, features_used
from tests.support.damaged_runs import DamagedRun
from tests.support.network import Network
from tests.support.runs import Run, scratch_run

DAMAGES_IN_A_REAL_RUN, DAMAGES_IN_A_SIMULATED_RUN = 12, 3


def require_every_feature(run: Run) -> dict[str, int]:
    used = dict(features_used(run))
    assert all(count > 0 for name, count in used.items() if name != "lent"), used
    return used


def processes(seed: int) -> Counter[str]:
    ranks, transport = 2 if seed % 3 == 2 else 1, "network" if seed % 2 else "disk"
    with scratch_run() as run, Network() as network:
        order = random.Random(seed).sample(FAULTS, len(FAULTS))
        faults, fates = Chaos(run, network, seed, order, ranks, transport).play()
        used = require_every_feature(run)
    print(
        f"seed {seed}: {ranks} ranks, weights by {transport}, {faults.total()} faults, {dict(fates)}",
        used,
        flush=True,
    )
    return Counter(kind for kind, _ in faults.elements())


def splits(seed: int) -> Counter[str]:
    victims = random.Random(seed).sample(ChangingSplit.VICTIMS * 2, 2 * len(ChangingSplit.VICTIMS))
    with scratch_run() as run:
        changes, fates = ChangingSplit(run, seed, victims).play()
        used = require_every_feature(run)
    print(
        f"seed {seed}: {changes} changes of the split, {len(victims)} kills, {dict(fates)}", used, flush=True
    )
    return Counter(victims)


def files(seed: int) -> Counter[str]:
    with scratch_run() as run:
        ranks = 2 if seed % 5 == 4 else 1
        outcomes = DamagedRun(run, seed, ranks).play([(None, None, None)] * DAMAGES_IN_A_REAL_RUN)
    print(f"seed {seed}: {ranks} ranks", *(", ".join(fault) for fault in outcomes), sep="\n  ", flush=True)
    return Counter(outcome for _, _, outcome in outcomes.elements())


def simulated(seed: int) -> Counter[str]:
    """The deaths and lost messages that these runs also meet are not counted."""
    outcomes, _ = damaged_run(seed, DAMAGES_IN_A_SIMULATED_RUN, MOVING)
    return Counter(outcome for _, _, outcome in outcomes.elements())


PARTS = {
    "processes": (processes, 7),
    "splits": (splits, 3),
    "files": (files, 5),
    "simulated": (simulated, 300),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("seeds", nargs="*", type=int)
    arguments, total = parser.parse_args(), 0
    for name, (play, runs) in PARTS.items():
        if arguments.only in (None, name):
            seeds = arguments.seeds or range(runs)
            made = sum(map(play, seeds), Counter[str]())
            total += made.total()
            print(f"{name}: {made.total()} faults in {len(seeds)} runs: {dict(made)}", flush=True)
    print(f"{total} faults, and every audit passed")
