"""The trainer's speed and memory on long packed answers, with the settings of math-1.5b."""

import math
import resource
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from areal_bus.learning.learner import Learner, Plan
from areal_bus.models.source import context_tokens, parameter_count
from areal_bus.records import Answer, Group, pack_ids
from tools.bench.gpu.job import Job, Report, Shape, require
from tools.bench.gpu.model import recipe

ROUNDS = 3  # after one that warms up


class TimedLearner(Learner):
    proximal_s = 0.0

    def _run_proximal_passes(self, plans: list[Plan]) -> None:
        began = now()
        super()._run_proximal_passes(plans)
        self.proximal_s = now() - began


def now() -> float:
    """The time at which the GPU has done all that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


def compiled(job: Job, report: Report) -> None:
    kernels = measure(job, report, "train.compile=true")
    if not job.on_gpu:
        report.skip("compiling", "needs a CUDA device")
    require(not job.on_gpu or "compiled layers" in kernels, "these figures are of layers left uncompiled")


def uncompiled(job: Job, report: Report) -> None:
    measure(job, report, "train.compile=false")


def measure(job: Job, report: Report, setting: str) -> list[str]:
    config = recipe(job, setting)
    model, began = Path(config.model), now()
    learner = TimedLearner(config, model, job.on_gpu)
    learner.reserve_memory(context_tokens(config, model))
    report.add("start-up", {"seconds": round(now() - began, 1), "kernels": learner.kernels, **memory(job)})
    if job.peak_tflops:
        report.add("peak_tflops", job.peak_tflops)
    else:
        report.skip("the share of peak FLOPs", "this device's peak is unknown: give PEAK, in TFLOP/s")
    for answers, longest in job.shape.batches:
        if job.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        groups = [random_group(job.shape, answers, longest, seed) for seed in range(1 + ROUNDS)]
        first, *rounds = [time_step(job, learner, group, parameter_count(model)) for group in groups]
        medians = {name: round(statistics.median(row[name] for row in rounds), 3) for name in first}
        seconds = {"each_step_s": [round(row["step_s"], 3) for row in (first, *rounds)]}
        report.add(f"{answers} answers of up to {longest} tokens", medians | seconds | memory(job))
    return learner.kernels


def random_group(shape: Shape, answers: int, longest: int, seed: int) -> Group:
    """Lengths differ from step to step, so that compiling again for a new size would show in the time."""
    rng, vocabulary = np.random.default_rng(seed), shape.model["vocab_size"]

    def answer(size: int) -> Answer:
        ids = rng.integers(vocabulary, size=size).tolist()
        return Answer.of(ids, [-math.log(vocabulary)] * size, [0] * size, rng.random())

    prompt = pack_ids(rng.integers(vocabulary, size=shape.prompt_tokens).tolist())
    sizes = rng.integers(longest * 3 // 4, longest + 1, size=answers).tolist()
    return Group(raw_prompt_ids=prompt, answers=[answer(size) for size in sizes])


def time_step(job: Job, learner: TimedLearner, group: Group, parameters: int) -> dict[str, float]:
    began = now()
    metrics = learner.step([group])
    step_s = now() - began
    tokens = sum(answer.ids.size for answer in group.answers)
    require(metrics["trained_tokens"] == tokens, f"not all {tokens} tokens were trained on: {metrics}")
    require(metrics["grad_norm"] and not metrics["skipped_updates"], f"an update was not made: {metrics}")
    figures: dict[str, float] = {"step_s": step_s}
    flops = useful_flops(job.shape, group, parameters)
    for suffix, seconds in (("", step_s), ("_without_proximal_pass", step_s - learner.proximal_s)):
        figures[f"tokens_per_s{suffix}"] = tokens / seconds
        if job.peak_tflops:
            figures[f"share_of_peak{suffix}"] = flops / seconds / (job.peak_tflops * 1e12)
    return figures


def useful_flops(shape: Shape, group: Group, parameters: int) -> float:
    """Of one forward and backward pass. Recomputing, the proximal pass and masked pairs do not count."""
    prompt, sizes = group.prompt_ids.size, [answer.ids.size for answer in group.answers]
    pairs = prompt**2 / 2 + sum(size * (prompt + size / 2) for size in sizes)
    attention = 12 * shape.model["num_hidden_layers"] * shape.model["hidden_size"] * pairs
    return 6 * parameters * (prompt + sum(sizes)) + attention


def memory(job: Job) -> dict[str, float]:
    if not job.on_gpu:
        return {"peak_resident_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)}
    return {
        "peak_allocated_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "peak_reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
    }
