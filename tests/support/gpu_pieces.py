"""Pieces for the runner behind `make gpu`, and that runner as a program. Each starts in a fresh Python.

usage: python -m tests.support.gpu_pieces FOLDER LIMIT_S PIECE...
"""

import subprocess
import sys
import time
from pathlib import Path

from tools.bench.gpu.job import Job, require
from tools.bench.gpu.runner import Results, run_pieces

SLEEP = ["sleep", "600"]


def passes(job, report):
    report.add("rate", 3)


def skips(job, report):
    report.skip("all of it", "needs TRL")


def fails(job, report):
    report.add("orphan", subprocess.Popen(SLEEP, start_new_session=True).pid)
    require(False, "a kernel is wrong")


def hangs(job, report):
    report.add("child", subprocess.Popen(SLEEP, start_new_session=True).pid)
    time.sleep(600)


if __name__ == "__main__":
    folder, limit_s, *names = sys.argv[1:]
    pieces = {name: f"{__spec__.name}:{name}" for name in names}
    results = Results(Path(folder, "out.json"))
    sys.exit(run_pieces(pieces, Job("tiny", folder, False, None), results, int(limit_s)))
