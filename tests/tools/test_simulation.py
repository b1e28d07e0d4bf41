"""The simulation of a cluster."""

import pytest

from tools.bench.simulation.hardware import Engine, Job
from tools.bench.simulation.systems import Asynchronous


def test_the_simulated_engine_takes_as_long_as_its_rounds_added_one_by_one():
    job, lengths = Job(), [300, 1000, 4000]
    engine, expected, speed = Engine(job), 0.0, job.peak_bytes_per_s * job.decode_efficiency
    engine.add(0, lengths, "")
    for position in range(max(lengths)):
        count = sum(length > position for length in lengths)
        expected += (
            2 * job.parameters + count * position * job.cache_bytes_per_token
        ) / speed + count * job.forward_s(1)
    for _ in lengths:
        engine.pop(now := engine.next_end())
    assert now == pytest.approx(expected, rel=1e-4)


def test_the_simulation_obeys_each_straggler_policy():
    job = Job(batch_size=8, group_size=2, median=1000, longest=30_000, sigma=1.5)
    wait, drop, keep = (Asynchronous(job, 6, 2, 1, policy).run(2, 20) for policy in ("wait", "drop", "keep"))
    assert wait.largest_lag == drop.largest_lag == 1 < keep.largest_lag
    assert wait.dropped == keep.dropped == 0 < drop.dropped and keep.tokens_per_s > wait.tokens_per_s
