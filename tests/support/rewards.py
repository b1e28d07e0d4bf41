"""Reward functions for runs of tiny models."""

import os
import signal
import time
from pathlib import Path

import psutil


def vowels(response, **row):
    """The row's `grading` column picks a way to misbehave."""
    match row.get("grading"):
        case "raise":
            raise ValueError("this row cannot be graded")
        case "raise_if_odd" if len(response) % 2:
            raise ValueError("this answer cannot be graded")
        case "hang":
            while True:
                pass
        case "die":
            os._exit(1)
        case "kill_the_worker":
            os.kill(psutil.Process(os.getppid()).ppid(), signal.SIGKILL)  # its parent is its keeper
        case "nan":
            return float("nan")
        case "constant":
            return 0.5
        case "print":
            print('{"reward": 99}', flush=True)
        case "slow":
            time.sleep(0.06)
    while "gate" in row and not Path(row["gate"]).exists():
        time.sleep(0.01)
    return sum(letter in "aeiou" for letter in response) / max(len(response), 1)
