"""A whole `areal-bus train`, in which first the generator and then the trainer is killed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from areal_bus.models.source import find_model, parameter_count
from areal_bus.store.folder import RunFolder
from tools.bench.gpu import reward
from tools.bench.gpu.job import Job, Report, require
from tools.bench.gpu.model import TASKS, random_model

STEPS, CHECKPOINT = 8, 4
KILLS = {1: "generator", CHECKPOINT + 1: "trainer"}  # after which step
# For each weight: two checkpoints of 12 bytes, and four versions and the final model of 2.
DISK_BYTES = 34
LARGEST_LOGPROB_GAP = 0.1  # a mean; bf16's rounding explains a few hundredths
COLUMNS = ("elapsed_s", "response_tokens", "wait_s", "train_s", "publish_s", "logprob_gap", "grad_norm")


def run(job: Job, report: Report) -> None:
    model = random_model(job)
    with tempfile.TemporaryDirectory() as home:
        folder, output = RunFolder(Path(home) / "run"), Path(home) / "output"
        has_room = shutil.disk_usage(home).free > DISK_BYTES * parameter_count(model)
        if not has_room:
            report.skip("restoring a checkpoint", "the temporary folder has no room for two")
        command = [sys.executable, "-m", "areal_bus", "train", "quickstart", f"output={folder.path}"]
        command += [*settings(job), f"train.checkpoint_every={CHECKPOINT if has_room else STEPS}"]
        environment = os.environ | {"XDG_CONFIG_HOME": home}
        environment.pop("AREAL_BUS_KEY_FILE", None)
        with output.open("w") as file:
            train = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        follow(train, folder, report)
        logs = {path.stem: path.read_text(errors="replace") for path in sorted(folder.logs.glob("*.log"))}
        print(*(f"-- {name}\n{text}" for name, text in logs.items()), output.read_text(), sep="\n")
        require(train.returncode == 0, f"the run exited with status {train.returncode}")
        for role in KILLS.values():
            require(f"{role}-0 was killed by SIGKILL" in output.read_text(), f"the {role} was not killed")
        warnings = [line for text in logs.values() for line in text.splitlines() if "[warning" in line]
        report.add("warnings", warnings)
        check_steps(read_steps(folder))
        require(parameter_count(find_model(str(folder.final))) == parameter_count(model), "no final model")


def settings(job: Job) -> list[str]:
    return [
        f"model={random_model(job)}",
        TASKS,
        f"reward.function={reward.__file__}:noise",
        f"rollout.max_new_tokens={job.shape.run_tokens}",
        f"train={{steps: {STEPS}, batch_size: {job.shape.run_groups}, minibatches: 2, lr: 1.0e-6}}",
        f"train.micro_batch_tokens={32 * job.shape.run_tokens}",
        "generator.max_concurrent=256",
        "staleness.max=1",  # so that the run cannot finish on what the first generator has made
    ]


def follow(train: subprocess.Popen[bytes], folder: RunFolder, report: Report) -> None:
    kills, reported = dict(KILLS), 0
    while True:
        has_ended, steps = train.poll() is not None, read_steps(folder)
        if len(steps) > reported:
            reported = len(steps)
            report.add("steps", {name: [round(row[name] or 0, 4) for row in steps] for name in COLUMNS})
        if has_ended:
            return
        if kills and len(steps) >= min(kills):
            role = kills.pop(min(kills))
            for child in psutil.Process(train.pid).children():
                if f"--role {role}" in " ".join(child.cmdline()):
                    child.kill()
                    report.add(f"{role} killed after step", len(steps))
        time.sleep(0.02)


def read_steps(folder: RunFolder) -> list[dict[str, Any]]:
    text = folder.metrics.read_text() if folder.metrics.exists() else ""
    return [json.loads(line) for line in text.rpartition("\n")[0].splitlines()]


def check_steps(steps: list[dict[str, Any]]) -> None:
    numbers = [row["step"] for row in steps]
    require(numbers == list(range(1, STEPS + 1)), f"the run made the steps {numbers}, of {STEPS}")
    for row in steps:
        require(row["trained_tokens"] == row["response_tokens"], f"some tokens were not trained on: {row}")
        require(row["grad_norm"] and not row["skipped_updates"], f"an update was not made: {row}")
        require(row["logprob_gap"] < LARGEST_LOGPROB_GAP, f"the generator and the trainer disagree: {row}")
