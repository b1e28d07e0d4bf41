"""This machine's cores, GPUs and memory."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from areal_bus.errors import UserError
from areal_bus.records import Role

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
# Every version of torch reads the first, so setting it would override a user's setting of the others.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
THREADS_ALONE = "AREAL_BUS_THREADS_ALONE"
BORROWS_A_DEVICE = "AREAL_BUS_BORROWS_A_DEVICE"  # set for a generator that runs on a trainer rank's device
_malloc_options: dict[int, int] = {}  # those that this process has set


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def given_threads() -> int | None:
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() else None


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise each large tensor is page-faulted in again from the kernel."""
    if platform.libc_ver()[0] == "glibc":
        _set_malloc_options({_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})
        # oneDNN and torch's wrapper would keep a kernel for each micro-batch's shape, which seldom recurs.
        # Those small blocks, strewn through the freed memory, make the heap grow with every step.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


def reuse_message_memory() -> None:
    """Make glibc keep some freed memory, or each large message is page-faulted in again from the kernel.

    These are the values at which its own thresholds stop rising.
    """
    if platform.libc_ver()[0] == "glibc" and not _malloc_options:
        _set_malloc_options({_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20})


def _set_malloc_options(options: dict[int, int]) -> None:
    _malloc_options.update(options)
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)


def use_expandable_segments() -> None:
    """Keep micro-batches of varying size from fragmenting CUDA's memory. Call it before importing torch."""
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"


def ask_torch(expression: str) -> str:
    """Evaluate it in a child process, so that this one need not import torch and can still choose GPUs."""
    probe = [sys.executable, "-P", "-c", f"import torch; print({expression})"]
    return subprocess.run(probe, capture_output=True, text=True, check=True).stdout.splitlines()[-1]


def visible_gpus() -> list[str]:
    granted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if granted == "" or not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    count = int(ask_torch("torch.cuda.device_count()"))
    return granted.split(",")[:count] if granted else [str(index) for index in range(count)]


def gpu_bytes() -> int:
    """The memory of the smallest visible GPU."""
    sizes = "torch.cuda.get_device_properties(n).total_memory for n in range(torch.cuda.device_count())"
    return int(ask_torch(f"min({sizes})"))


def select_gpus(wanted: str, visible: Sequence[str]) -> list[str]:
    """`wanted` counts within the visible GPUs, so it never reaches past what a scheduler granted."""
    if wanted == "none":
        return []
    matches = [re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part.strip()) for part in wanted.split(",")]
    ranges = [range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0) for ends in matches]
    indices = [index for span in ranges for index in span]
    if not all(ranges) or len(set(indices)) < len(indices):
        raise UserError(f"--gpus {wanted}: name each GPU once, as in 0-3 or 0,2, or say none.")
    if not visible:
        raise UserError(
            f"--gpus {wanted}: no GPU is visible to torch here. Leave the flag out to use the CPU."
        )
    if max(indices) >= len(visible):
        raise UserError(f"--gpus {wanted}: only {len(visible)} GPUs are visible here, counted from 0.")
    return [visible[index] for index in indices]


def set_aside_cpus(role: Role, count: int) -> None:
    """Keep the last few of this machine's CPUs for reward workers, but at most half."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        if count := min(count, len(allowed) // 2):
            os.sched_setaffinity(0, allowed[-count:] if role == "reward" else allowed[:-count])
