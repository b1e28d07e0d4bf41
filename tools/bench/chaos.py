#!/usr/bin/env python3
"""Runs of a tiny model under seeded faults, each audited at its end. Needs root.

usage: python -m tools.bench.chaos [SEED...]
"""

import random
import sys
from collections import Counter

from tests.support.chaos import FAULTS, Chaos
from tests.support.network import Network
from tests.support.runs import scratch_run


def main(seeds: list[int]) -> None:
    made: Counter[tuple[str, str]] = Counter()
    for seed in seeds:
        ranks, transport = 2 if seed % 3 == 2 else 1, "network" if seed % 2 else "disk"
        with scratch_run() as run, Network() as network:
            order = random.Random(seed).sample(FAULTS, len(FAULTS))
            faults, fates = Chaos(run, network, seed, order, ranks, transport).play()
        made += faults
        print(
            f"seed {seed}: {ranks} ranks, weights by {transport}, {faults.total()} faults, {dict(fates)}",
            flush=True,
        )
    print(f"{made.total()} faults of {len(made)} kinds in {len(seeds)} runs, and every audit passed")


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or list(range(7)))
