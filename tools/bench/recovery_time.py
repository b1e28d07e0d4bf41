#!/usr/bin/env python3
"""Seconds from SIGKILL until `train` has completed a step with the role's replacement. Default timeouts.

usage: python -m tools.bench.recovery_time [ROLE...]
"""

import os
import signal
import statistics
import sys
import time
from typing import Any

from tests.support.processes import until
from tests.support.runs import scratch_run

KILLS = 3


def seconds_to_recover(run: Any, role: str) -> float:
    pid = next(worker.pid for worker in run.status().workers if worker.role == role)
    os.kill(pid, signal.SIGKILL)
    started = time.monotonic()
    # More steps than the groups from before the death could fill.
    run.wait_for_step(len(run.metrics()) + 5)
    return time.monotonic() - started


if __name__ == "__main__":
    with scratch_run() as run:
        run.command("train", run.config, "train.steps=999999", "bus.heartbeat_s=1", "keep={weights: 2}")
        until(lambda: len(run.metrics()) > 5)
        for role in sys.argv[1:] or ("controller", "reward", "generator", "trainer"):
            times = [seconds_to_recover(run, role) for _ in range(KILLS)]
            print(
                f"{role}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})", flush=True
            )
