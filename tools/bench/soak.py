#!/usr/bin/env python3
"""Each role's memory and open files, and the run folder's size, over 8,000 steps of a tiny model.

usage: python -m tools.bench.soak
"""

import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.runs import questions, scratch_run

MARKS = range(500, 8001, 500)
_GROWING = ("metrics.jsonl", "eval.jsonl", "activity.jsonl", "history.jsonl", "ledger.sqlite")


def kilobytes(folder: Path, growing: bool) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size if path.is_file() and path.name.startswith(_GROWING) == growing else 0
    return size // 1000


if __name__ == "__main__":
    with scratch_run() as run:
        settings = ["train.steps=9999", "keep={rollouts: 20, weights: 2}", "eval.every=100", "train.lr=1e-5"]
        settings += ["weights.transport=network", f"weights.cache={run.folder.path}/cache"]
        roles = run.start(*settings, run.eval_set(questions(4)))
        for mark in MARKS:
            while not run.folder.status.exists() or run.status().version < mark + 10:
                time.sleep(0.2)
            for worker in roles.values():
                worker.signal(signal.SIGSTOP)
            processes = {role: psutil.Process(worker.pid) for role, worker in roles.items()}
            print(
                f"step {mark}:",
                *(
                    f"{role} {p.memory_info().rss / 1e6:.1f} MB, {p.num_fds()} files;"
                    for role, p in processes.items()
                ),
                f"metrics, activity, history and ledger {kilobytes(run.folder.path, True)} kB,",
                f"the rest {kilobytes(run.folder.path, False)} kB",
                flush=True,
            )
            for worker in roles.values():
                worker.signal(signal.SIGCONT)
