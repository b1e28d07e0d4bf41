"""The GPU tests, the kernels' comparisons, a run with roles killed in it, and the benchmarks."""

import argparse
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tools.bench.gpu.job import SHAPES, Job
from tools.bench.gpu.runner import Results, run_pieces

# In order of importance, for a machine that is available for a short time.
PIECES = {
    "tests": "tools.bench.gpu.checks:gpu_tests",
    "kernels": "tools.bench.gpu.checks:kernels",
    "trainer": "tools.bench.gpu.trainer:compiled",
    "trainer-uncompiled": "tools.bench.gpu.trainer:uncompiled",
    "run": "tools.bench.gpu.killed_run:run",
    "decoding": "tools.bench.gpu.decoding:rates",
    "swap": "tools.bench.gpu.comparisons:swap_costs",
    "packing": "tools.bench.gpu.comparisons:packing",
    "staleness": "tools.bench.gpu.comparisons:staleness",
    "interruption": "tools.bench.gpu.comparisons:interruption",
    "overhead": "tools.bench.gpu.comparisons:role_overhead",
    "trl": "tools.bench.gpu.comparisons:against_trl",
}
PACKAGES = ("torch", "triton", "transformers", "flash-attn-3", "vllm", "trl")
# NVIDIA's figures for dense bf16 products.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989.0, "NVIDIA H200": 989.0, "NVIDIA A100-SXM4-80GB": 312.0}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.gpu", description=__doc__)
    parser.add_argument("peak", nargs="?", type=float, help="the GPU's bf16 TFLOP/s: 989 for an H100 SXM")
    parser.add_argument("--pieces", nargs="+", choices=PIECES, default=list(PIECES))
    parser.add_argument("--shape", choices=SHAPES, default="1.5b", help="tiny also runs with no GPU")
    parser.add_argument("--results", type=Path, help="the JSON file to add to: runs/gpu-SHAPE.json")
    parser.add_argument("--limit", type=float, default=540, help="seconds after which a piece is ended")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"), help="for the model and the logs")
    arguments = parser.parse_args()
    if arguments.limit <= 0 or (arguments.peak is not None and arguments.peak <= 0):
        parser.error("the peak and the limit must be above 0")
    return arguments


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": sys.version.split()[0]}
    for name in PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def main() -> int:
    arguments = parse_arguments()
    results = Results(arguments.results or Path(f"runs/gpu-{arguments.shape}.json"))
    # Asked in another process, so that this one holds no GPU memory while the pieces run.
    asked = subprocess.run([sys.executable, "-m", "tools.bench.gpu.device"], stdout=subprocess.PIPE)
    if asked.returncode:
        return asked.returncode
    device = json.loads(asked.stdout.splitlines()[-1])
    if not device["gpus"] and arguments.shape != "tiny":
        sys.exit("error: torch sees no CUDA device. `make gpu SHAPE=tiny` rehearses on the CPU.")
    peak = arguments.peak or PEAK_TFLOPS.get(device["name"])
    results.describe(shape=arguments.shape, device=device, versions=versions())
    work = arguments.work.absolute()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(work / "compiled"))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in the roles
    job = Job(arguments.shape, str(work), device["gpus"] > 0, peak)
    return run_pieces({name: PIECES[name] for name in arguments.pieces}, job, results, arguments.limit)


if __name__ == "__main__":
    sys.exit(main())
