#!/usr/bin/env python3
"""The pause in decoding at each swap, with the generator's link free and capped. Needs root.

usage: python -m tools.bench.capped_link
"""

import json
import re
import statistics
import time
from typing import Any

from tests.support.models import make_model
from tests.support.network import Network
from tests.support.runs import scratch_run

RATES = (None, "200mbit", "40mbit")
SWAPS = 6


def record_pauses() -> None:
    """At each swap: the time between the tokens on either side, and the longest between any others."""
    from areal_bus.engines.torch_engine import TorchEngine

    step = TorchEngine._step
    last = {"version": 0, "time": 0.0, "longest": 0.0}

    def timed(engine: TorchEngine, arrived: Any) -> Any:
        finished, now = step(engine, arrived), time.monotonic()
        gap = now - last["time"] if last["time"] else 0.0
        if engine.version != last["version"]:
            print(json.dumps([gap, last["longest"]]), flush=True)
            last["longest"] = gap = 0.0
        last.update(version=engine.version, time=now, longest=max(last["longest"], gap))
        return finished

    TorchEngine._step = timed  # type: ignore[method-assign, assignment]


def measure(rate: str | None) -> str:
    with scratch_run() as run, Network() as network:
        model = make_model(run.home / "wide", hidden_size=256, intermediate_size=4096)
        head, node = network.add("head"), network.add("node")
        if rate:
            network.cap_downloads(node, rate)
        # With no bound on lag and no deltas, the generator always has work and always pulls in full.
        settings = ["staleness.max=null", "buffer.size=9999", "train.steps=9999", "weights.deltas=false"]
        settings += [f"model={model}", f"weights.cache={run.home}/cache", "generator.max_concurrent=16"]
        run.controller(*settings, "train.lr=1e-6", "--bind", f"tcp://{head.address}:*", host=head)
        generator = run.worker("generator", host=node.hiding(run.folder.path), prepare=(record_pauses,))
        run.worker("reward", host=head)
        run.worker("trainer", host=head)
        while generator.running and generator.out.count("\n") <= SWAPS:
            time.sleep(0.2)
        pauses, others = zip(*map(json.loads, generator.out.splitlines()[1:]), strict=True)
        fetches = [float(seconds) for seconds in re.findall(r"fetch_s=(\S+)", generator.err)[1:]]
        size = (model / "model.safetensors").stat().st_size
    return (
        f"link {rate or 'free':>8}  {size / 1e6:.0f} MB pulled in {statistics.median(fetches):.2f} s  "
        f"pause {1e3 * statistics.median(pauses):.0f} ms ({1e3 * min(pauses):.0f}-{1e3 * max(pauses):.0f})  "
        f"longest other gap {1e3 * max(others):.0f} ms"
    )


if __name__ == "__main__":
    for rate in RATES:
        print(measure(rate), flush=True)
