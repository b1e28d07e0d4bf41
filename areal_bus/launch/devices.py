"""This machine's cores and GPUs, and who gets which."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.records import Role


class Placement(NamedTuple):
    role: Role
    gpus: Sequence[str]  # as CUDA_VISIBLE_DEVICES names them; none for the CPU
    threads: int

    def describe(self) -> str:
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        return f"CPU, {self.threads} thread{'s' if self.threads > 1 else ''}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ask_torch(expression: str) -> str:
    """Asked of a child, so that this process need not import torch, and can still choose its devices."""
    probe = [sys.executable, "-P", "-c", f"import torch; print({expression})"]
    return subprocess.run(probe, capture_output=True, text=True, check=True).stdout.splitlines()[-1]


def visible_gpus() -> list[str]:
    granted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if granted == "" or not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    count = int(ask_torch("torch.cuda.device_count()"))
    return granted.split(",")[:count] if granted else [str(index) for index in range(count)]


def select_gpus(wanted: str | None, visible: Sequence[str]) -> list[str]:
    """`wanted` counts within the visible GPUs, so it never reaches past what a scheduler granted."""
    if wanted is None:
        return list(visible[:1])
    if wanted == "none":
        return []
    spans = [re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part.strip()) for part in wanted.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    indices = [index for each in ranges for index in each]
    if not all(ranges) or len(set(indices)) < len(indices):
        raise UserError(f"--gpus {wanted}: name each GPU once, as in 0-3 or 0,2, or say none.")
    if not visible:
        raise UserError(
            f"--gpus {wanted}: no GPU is visible to torch here. Leave the flag out to use the CPU."
        )
    if max(indices) >= len(visible):
        raise UserError(f"--gpus {wanted}: only {len(visible)} GPUs are visible here, counted from 0.")
    return [visible[index] for index in indices]


def choose_engine(setting: str, on_gpu: bool) -> Literal["torch", "vllm"]:
    installed = importlib.util.find_spec("vllm") is not None
    if setting == "vllm" and not installed:
        raise UserError(
            "generator.engine is vllm, which is not installed. Install the [vllm] extra, or use torch."
        )
    return "vllm" if setting == "vllm" or (setting == "auto" and on_gpu and installed) else "torch"


def place_roles(config: Config, gpus: Sequence[str], core_count: int) -> list[Placement]:
    """The workers that `train` starts. The trainer takes the last GPU, and shares it if there is no other."""
    spare = list(gpus[:-1] or gpus)
    generators = config.generator.workers or max(len(spare), 1)
    if gpus and generators > len(spare):
        raise UserError(f"generator.workers is {generators}, but the GPUs here have room for {len(spare)}.")
    threads = max(core_count // (generators + 1), 1)
    return [
        Placement("trainer", gpus[-1:], max(core_count - generators * threads, 1)),
        *(Placement("generator", spare[index : index + 1], threads) for index in range(generators)),
        *(Placement("reward", [], 1) for _ in range(config.reward.workers)),
    ]


def describe_placements(config: Config, placements: Sequence[Placement]) -> list[str]:
    trainer = next(each for each in placements if each.role == "trainer")
    lines = []
    for each in placements:
        if each.role == "generator":
            shared = (
                ", with the memory that the trainer leaves" if each.gpus and each.gpus == trainer.gpus else ""
            )
            engine = choose_engine(config.generator.engine, bool(each.gpus))
            lines.append(f"generator: {engine} engine on {each.describe()}{shared}")
    return [*lines, f"trainer: on {trainer.describe()}"]
