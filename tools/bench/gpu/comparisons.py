"""The other benchmarks on the random model, cut to one round so that each fits in a piece."""

import json
from collections.abc import Sequence
from importlib.util import find_spec

from tests.support.runs import scratch_run
from tools.bench import ideas, overhead, swap, versus_trl
from tools.bench.gpu.job import Job, Report
from tools.bench.gpu.model import random_model

# These start a trainer many times, and compiling would take most of the piece.
UNCOMPILED = "train.compile=false"


def swap_costs(job: Job, report: Report) -> None:
    for setting, figures in swap.costs([f"model={random_model(job)}", UNCOMPILED]):
        report.add(setting, {name: [round(value, 6) for value in values] for name, values in figures.items()})


def packing(job: Job, report: Report) -> None:
    for name, rates in ideas.packing_rates(random_model(job), job.on_gpu).items():
        report.add(name, {"tokens_per_s": [round(rate, 1) for rate in rates]})


def staleness(job: Job, report: Report) -> None:
    _arms(job, report, ["η = 0", "η = 1", "η = 4"])


def interruption(job: Job, report: Report) -> None:
    _arms(job, report, ["η = 4", "η = 4, drain", "η = 4, keep_cache"])


def _arms(job: Job, report: Report, names: Sequence[str]) -> None:
    model = random_model(job)
    for name in names:
        with scratch_run(job.on_gpu) as run:
            rate = ideas.run_rate(run, [*ideas.ARMS[name], f"model={model}", UNCOMPILED])
        report.add(name, {"tokens_per_s": round(rate, 1)})


def role_overhead(job: Job, report: Report) -> None:
    if not find_spec("vllm"):
        report.skip("the generator role against bare vLLM", "needs vLLM")
        return
    for name, rate in overhead.one_round(random_model(job), [UNCOMPILED]):
        report.add(name, {"tokens_per_s": round(rate, 1)})


def against_trl(job: Job, report: Report) -> None:
    if not find_spec("trl"):
        report.skip("the comparison with TRL", "needs TRL")
        return
    theirs: dict[str, object] = {"use_vllm": True, "vllm_mode": "colocate"}
    if not (job.on_gpu and find_spec("vllm")):
        theirs = {}
        report.skip("both sides on vLLM", "needs vLLM and a CUDA device")
    settings = [
        f"model={random_model(job)}",
        f"rollout.max_new_tokens={2 * job.shape.run_tokens}",
        f"train={{batch_size: {2 * job.shape.run_groups}, micro_batch_tokens: {32 * job.shape.run_tokens}}}",
        "generator.max_concurrent=256",
        # A random model earns no reward, and we would skip its answers. The bonus makes us train on all.
        "algorithm.entropy_bonus=1e-6",
    ]
    our_rate = versus_trl.timed(settings, steps=6).rate
    report.add("ours", {"tokens_per_s": round(our_rate, 1)})
    their_rate = versus_trl.timed(settings, 2, json.dumps(theirs)).rate
    report.add("TRL", {"tokens_per_s": round(their_rate, 1), "settings": theirs})
    report.add("ratio", round(our_rate / their_rate, 2))
