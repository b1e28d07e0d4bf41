"""This machine's cores and GPUs, and who gets which."""

import ctypes
import importlib.util
import os
import platform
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

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
THREADS_ALONE = "AREAL_BUS_THREADS_ALONE"


class Placement(NamedTuple):
    role: Role
    gpus: Sequence[str]  # as CUDA_VISIBLE_DEVICES names them; none for the CPU
    threads: int
    threads_alone: int | None = None  # for a generator, while the trainer waits

    @property
    def environment(self) -> dict[str, str]:
        alone = {THREADS_ALONE: str(self.threads_alone)} if self.threads_alone else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(self.threads), **alone}

    def describe(self) -> str:
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        return f"CPU, {self.threads} thread{'s' if self.threads > 1 else ''}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def given_threads() -> int | None:
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() else None


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and then faults the next one in page by page."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
        # oneDNN and torch's wrapper would keep a kernel for each micro-batch's shape, which seldom recurs.
        # Those small blocks, strewn through the freed memory, make the heap grow with every step.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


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


def select_gpus(wanted: str, visible: Sequence[str]) -> list[str]:
    """`wanted` counts within the visible GPUs, so it never reaches past what a scheduler granted."""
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


def gpus_per_process(role: Role, config: Config, gpus: Sequence[str]) -> list[Sequence[str]]:
    """One entry for each engine or rank that these GPUs make."""
    size = config.generator.tensor_parallel if role == "generator" else 1
    if len(gpus) % size:
        raise UserError(
            f"generator.tensor_parallel is {size}, which does not divide the {len(gpus)} GPUs given."
        )
    if role == "trainer" and len(gpus) > config.train.ranks:
        raise UserError(
            f"--gpus makes {len(gpus)} ranks, but train.ranks is {config.train.ranks}. "
            "Give the controller the total over all nodes."
        )
    if size > 1 and gpus and choose_engine(config.generator.engine, True) != "vllm":
        raise UserError("generator.tensor_parallel needs vLLM. Install the [vllm] extra.")
    return [gpus[start : start + size] for start in range(0, len(gpus), size)]


def set_aside_cpus(role: Role, count: int) -> None:
    """Keep the last few of this machine's CPUs for reward workers, but at most half."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        if count := min(count, len(allowed) // 2):
            os.sched_setaffinity(0, allowed[-count:] if role == "reward" else allowed[:-count])


def choose_engine(setting: str, on_gpu: bool) -> Literal["torch", "vllm"]:
    installed = importlib.util.find_spec("vllm") is not None
    if setting == "vllm" and not installed:
        raise UserError(
            "generator.engine is vllm, which is not installed. Install the [vllm] extra, or use torch."
        )
    return "vllm" if setting == "vllm" or (setting == "auto" and on_gpu and installed) else "torch"


def place_roles(config: Config, gpus: Sequence[str], core_count: int) -> list[Placement]:
    """The workers that `train` starts. The trainer takes the last GPUs, and shares if there is no other."""
    ranks, size = config.train.ranks, config.generator.tensor_parallel
    if gpus and ranks > len(gpus):
        raise UserError(
            f"train.ranks is {ranks}, but there are {len(gpus)} GPUs here. Try `areal-bus launch`."
        )
    spare = gpus[:-ranks] if len(gpus) - ranks >= size else gpus
    room = gpus_per_process("generator", config, spare[: len(spare) // size * size] or spare)
    generators = config.generator.workers or max(len(room), 1)
    if gpus and generators > len(room):
        raise UserError(f"generator.workers is {generators}, but the GPUs here have room for {len(room)}.")
    threads, alone = max(core_count // (generators + ranks), 1), None
    rank_threads = max((core_count - generators * threads) // ranks, 1)
    if given := given_threads():
        threads = rank_threads = given
    elif not gpus:
        # Each side takes the other's cores while that one waits. The trainer's threads sleep when there is
        # no core for them, but their number is fixed, so that a replay adds up in the same order.
        rank_threads, alone = max(core_count // ranks, 1), max(core_count // generators, 1)
    return [
        *(Placement("trainer", gpus[-ranks:][rank : rank + 1], rank_threads) for rank in range(ranks)),
        *(Placement("generator", room[index] if room else [], threads, alone) for index in range(generators)),
        *(Placement("reward", [], 1) for _ in range(config.reward.workers)),
    ]


def describe_placements(config: Config, placements: Sequence[Placement]) -> list[str]:
    ranks = [each for each in placements if each.role == "trainer"]
    training = {gpu for each in ranks for gpu in each.gpus}
    lines = []
    for each in placements:
        if each.role == "generator":
            shared = ", with the memory that the trainer leaves" if training & set(each.gpus) else ""
            engine = choose_engine(config.generator.engine, bool(each.gpus))
            lines.append(f"generator: {engine} engine on {each.describe()}{shared}")
    return [*lines, *(f"trainer: on {each.describe()}" for each in ranks)]
