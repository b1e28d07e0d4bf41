"""The most tokens a second that any schedule could train, on the simulated hardware."""

import numpy as np

from tools.bench.simulation.hardware import Engine, Job


def always_busy(job: Job, lengths: list[int], gpus: int, counts_swaps: bool = True) -> float:
    """No GPU ever waits, and a GPU may be divided between the two sides in any proportion.

    With `counts_swaps`, generators spend part of each step on its version, and the trainer on publishing it.
    """
    sizes = np.array(lengths, float)
    tokens = sizes.mean() * job.batch_size * job.group_size  # of a step, as are the seconds below
    speed = job.peak_bytes_per_s * job.decode_efficiency
    cached = (sizes**2 / 2).sum() / sizes.sum()  # in a running answer, on average
    training_s = tokens * 4 * sum(map(job.forward_s, lengths)) / sizes.sum()
    # The mean of `forward_s` over an answer's growth, by Simpson's rule, which is exact for it.
    recompute_s = sum(n * (4 * job.forward_s(n / 2) + job.forward_s(n)) / 6 for n in lengths) / sizes.sum()

    def step_s(answers: int) -> float:
        token_s = (2 * job.parameters / answers + cached * job.cache_bytes_per_token) / speed + job.forward_s(
            1
        )
        swap_s = counts_swaps * (job.swap_s + answers * recompute_s)
        publish_s = counts_swaps * job.step_overhead_s
        low, high = max(swap_s, publish_s), 1e7
        while high - low > 1e-4:
            middle = (low + high) / 2
            needed = tokens * token_s / (middle - swap_s) + training_s / (middle - publish_s)
            low, high = (middle, high) if needed > gpus else (low, middle)
        return high

    return float(tokens / min(map(step_s, range(1, job.max_concurrent + 1))))


def allowed_by_staleness(job: Job, lengths: list[int], gpus: int, bound: int) -> float:
    """Within η + 1 steps, the longest answer runs alone on a GPU, and then all GPUs train on its batch."""
    engine, batches = Engine(job), len(lengths) / (job.batch_size * job.group_size)
    engine.add(0, [max(lengths)], "")
    training_s = (job.train_s(lengths, gpus) - job.step_overhead_s) / batches + job.step_overhead_s
    cycle_s = engine.next_end() + (bound + 1) * job.swap_s + training_s
    return (bound + 1) * sum(lengths) / batches / cycle_s
