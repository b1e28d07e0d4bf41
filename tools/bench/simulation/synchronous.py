"""The ideal synchronous system that we compare with."""

from tools.bench.simulation.hardware import Engine, Job


def synchronous_rate(job: Job, gpus: int, steps: int) -> float:
    """All GPUs generate a batch, its answers dealt out evenly, and then all train on it."""
    seconds, tokens = 0.0, 0
    for step in range(steps):
        positions = range(step * job.batch_size, (step + 1) * job.batch_size)
        lengths = [length for position in positions for length in job.lengths(position)]
        seconds += max(_generate_s(job, lengths[gpu::gpus]) for gpu in range(gpus)) + job.train_s(
            lengths, gpus
        )
        tokens += sum(lengths)
    return tokens / seconds


def _generate_s(job: Job, lengths: list[int]) -> float:
    engine, now, waiting = Engine(job), 0.0, lengths[job.max_concurrent :]
    engine.add(now, lengths[: job.max_concurrent], "")
    for _ in lengths:
        engine.pop(now := engine.next_end())
        engine.add(now, [waiting.pop()] if waiting else [], "")
    return now
