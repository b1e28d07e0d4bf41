"""The trainer's peak memory in one micro-batch, beyond its weights and Adam's state.

usage: python -m tools.bench.trainer_memory
"""

import ctypes
import re
from pathlib import Path

from areal_bus import load_config
from areal_bus.learning.learner import Learner
from areal_bus.models.source import find_model
from areal_bus.records import Answer, Group, pack_ids

CASES = ((48, 20), (480, 2), (480, 4), (1920, 1))  # an answer's tokens, and how many answers
_M_MMAP_THRESHOLD = -3


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor stops counting
    config = load_config("quickstart", ["train.micro_batch_tokens=4096"])
    learner = Learner(config, find_model(config.model), on_gpu=False)
    for length, count in CASES:
        answers = [Answer.of([5] * length, [-3.0] * length, [0] * length, 1.0) for _ in range(count)]
        answers.append(Answer.of([5], [-3.0], [0], 0.0))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = kilobytes("VmRSS")
        learner.step([Group(raw_prompt_ids=pack_ids([4] * 48), answers=answers)])
        megabytes, tokens = (kilobytes("VmHWM") - before) / 1e3, 48 + length * count
        print(
            f"{count} answers of {length}: {megabytes:.0f} MB, {megabytes / tokens:.2f} a token", flush=True
        )
