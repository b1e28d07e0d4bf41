"""Running pieces one after another, each under a time limit, and keeping their results in one file."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from tools.bench.gpu.job import Job, write_json

_PR_SET_CHILD_SUBREAPER = 36
_LAST_LINES = 40
_NAMES = 3  # printed for each reason to skip; the file has all


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._content: dict[str, Any] = {"pieces": {}}
        try:
            if path.exists():
                self._content = json.loads(path.read_text(encoding="utf-8"))
            self.pieces: dict[str, Any] = self._content["pieces"]
            path.parent.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, KeyError, TypeError):
            sys.exit(f"error: cannot add results to {path}. Name another file.")

    def describe(self, **machine: object) -> None:
        """One file is for one shape on one kind of machine, or its heading would mislabel earlier pieces."""
        for name, value in machine.items():
            if self.pieces and (earlier := self._content.get(name)) != value:
                sys.exit(f"error: {self.path} is for the {name} {earlier}, not {value}. Name another file.")
        self._content = machine | {"pieces": self.pieces}

    def record(self, name: str, piece: dict[str, Any]) -> None:
        self.pieces[name] = piece
        write_json(self.path, self._content)

    def print_summary(self) -> None:
        print(f"== {self.path}")
        for name, piece in self.pieces.items():
            print(f"{name}: {piece['status']}, {piece.get('seconds', 0):.0f} s")
            by_reason = defaultdict(list)
            for what, why in piece.get("skipped", {}).items():
                by_reason[why].append(what)
            for why, names in by_reason.items():
                more = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
                print(f"  skipped {', '.join(names[:_NAMES])}{more}: {why}")


def run_pieces(pieces: Mapping[str, str], job: Job, results: Results, limit_s: float) -> int:
    """Returns an exit status. It ends every descendant of this process, so call it in one of its own."""
    if sys.platform == "linux":
        # Roles have sessions of their own. This keeps them our descendants after their parent has died.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    (logs := Path(job.work) / "logs").mkdir(parents=True, exist_ok=True)
    for name, function in pieces.items():
        print(f"== {name}", flush=True)
        piece: dict[str, Any] = {"status": "unfinished", "started": f"{datetime.now(UTC):%FT%TZ}"}
        results.record(name, piece)
        try:
            _run(function, job, limit_s, logs / f"{name}.log", piece, all_gpus=name == "tests")
        finally:
            results.record(name, piece)
        for figure, value in piece["figures"].items():
            print(f"{figure}: {json.dumps(value, ensure_ascii=False)}")
        print(*piece.get("last_output", []), piece["status"], sep="\n", flush=True)
    results.print_summary()
    return int(any(results.pieces[name]["status"] not in ("passed", "skipped") for name in pieces))


def _run(function: str, job: Job, limit_s: float, log: Path, piece: dict[str, Any], all_gpus: bool) -> None:
    """Fills in `piece`, also when it is interrupted."""
    # A piece's temporary files go here, because one that is killed would leave checkpoints of many GB.
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        report, began = Path(scratch) / "report.json", time.monotonic()
        environment = os.environ | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1"}
        if job.on_gpu and not all_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        command = [sys.executable, "-m", "tools.bench.gpu.piece", function, json.dumps(job), str(report)]
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )
            piece["status"] = "failed" if process.wait(limit_s) else "passed"
        except subprocess.TimeoutExpired:
            piece["status"] = "timed out"
        finally:
            _end_descendants()
            piece |= {"seconds": round(time.monotonic() - began, 1), "figures": {}, "skipped": {}}
            piece |= json.loads(report.read_text(encoding="utf-8")) if report.exists() else {}
    if piece["status"] != "passed":
        piece["last_output"] = log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
    elif not piece["figures"]:
        piece["status"] = "skipped" if piece["skipped"] else "failed"


def _end_descendants() -> None:
    deadline = time.monotonic() + 30  # a process that is stuck in the GPU's driver may never end
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
