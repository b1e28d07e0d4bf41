#!/usr/bin/env python3
"""The peak memory of all of a LoRA run's processes, from its start to its exit, and the size of a version.

usage: python -m tools.bench.lora_memory [KEY=VALUE ...]

It runs `areal-bus train` with SmolLM2-1.7B-Instruct in bf16, for five steps of 2 x 4 answers of 48 tokens.
The arguments are settings, such as lora.publish=merged or algorithm.kl_penalty=0.05. Memory is the sum of
the processes' PSS, which counts a shared page once.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from areal_bus.config.load import read_config
from areal_bus.models.source import find_model, weight_files
from areal_bus.store.folder import RunFolder
from areal_bus.store.lines import stored_rows
from areal_bus.system.processes import python_module
from tools.bench.rewards import VARYING

INTERVAL_S = 0.2
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "dtype": "bfloat16",
    "lora": {"rank": 8, "publish": "adapter"},
    "reward": {"function": VARYING},
    "rollout": {"group_size": 4, "max_new_tokens": 48},
    "train": {"steps": 5, "batch_size": 2, "lr": 1e-4},
}
# Stories, so that answers run to the limit.
TASKS = [{"prompt": f"Tell a long story about {count} goats.", "answer": count} for count in range(2, 42)]


def memory_by_role(root: psutil.Process) -> dict[str, int]:
    found: dict[str, int] = {}
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                role = next(
                    (word for word in process.cmdline() if word in ("trainer", "generator")), "others"
                )
                found[role] = found.get(role, 0) + process.memory_full_info().pss
    return found


def peak_memory(command: list[str]) -> dict[str, int]:
    peak: dict[str, int] = {}
    with subprocess.Popen(command, stdout=sys.stderr) as child:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, memory_by_role(root), key=lambda sample: sum(sample.values()))
            time.sleep(INTERVAL_S)
    if child.returncode:
        sys.exit(f"the run ended with status {child.returncode}")
    return peak


def report(run: RunFolder, peak: dict[str, int]) -> None:
    config, metrics = read_config(run.config), stored_rows(run.metrics)
    if not all(row["grad_norm"] for row in metrics):
        sys.exit("a step had no gradient, so its memory is not that of training")
    model = sum(path.stat().st_size for path in weight_files(find_model(config.model)))
    version = sum(path.stat().st_size for path in run.weights(config.train.steps).iterdir())
    roles = ", ".join(f"{role} {size / 1e9:.2f}" for role, size in sorted(peak.items()))
    print(f"peak PSS: {sum(peak.values()) / 1e9:.2f} GB ({roles})")
    print(f"a version: {version / 1e6:.1f} MB, {version / model:.1%} of the model's {model / 1e6:.0f} MB")
    logs = "".join(path.read_text() for path in run.path.rglob("generator*.log"))
    if pulled := max(map(int, re.findall(r"pulled_bytes\W+(\d+)", logs)), default=0):
        print(f"the largest on the wire: {pulled / 1e6:.1f} MB, {pulled / model:.1%}")
    for name in ("trained_tokens", "grad_norm", "logprob_gap", "kl", "publish_s"):
        print(f"{name}:", *(f"{row[name]:.3g}" for row in metrics if row[name] is not None))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        run, tasks, config = (
            RunFolder(Path(name, "run")),
            Path(name, "tasks.jsonl"),
            Path(name, "config.yaml"),
        )
        tasks.write_text("".join(f"{json.dumps(task)}\n" for task in TASKS))
        config.write_text(json.dumps(SETTINGS | {"output": str(run.path), "data": {"train": str(tasks)}}))
        report(run, peak_memory(python_module("areal_bus", "train", str(config), *sys.argv[1:])))


if __name__ == "__main__":
    main()
