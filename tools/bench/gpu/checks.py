"""The GPU tests, and the start-up comparisons of each fast kernel with the plain way."""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import uvloop
from structlog.testing import capture_logs

from areal_bus.engines.load import load_engine
from areal_bus.learning.learner import Learner
from tools.bench.gpu.job import Job, Report, require
from tools.bench.gpu.model import recipe

GPU_KERNELS = ("FlashAttention 3", "FlashAttention 2", "compiled layers", "fused head")


def gpu_tests(job: Job, report: Report) -> None:
    # The other files import extras, such as wandb, that this machine may lack.
    files = [str(path) for path in sorted(Path("tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder) / "tests.xml"
        options = ["-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
        options += ["--numprocesses", "4" if job.on_gpu else "0"]
        status = subprocess.run([sys.executable, "-m", "pytest", *options, f"--junitxml={xml}", *files])
        require(xml.exists(), "pytest did not start")
        cases = list(ElementTree.parse(xml).iter("testcase"))
    passed, failed, lacks_a_device = 0, {}, False
    for case in cases:
        name = f"{case.get('classname', '').removeprefix('tests.')}::{case.get('name')}"
        if problems := [*case.iter("failure"), *case.iter("error")]:
            failed[name] = problems[0].get("message", "")[-1000:]
        elif (skipped := case.find("skipped")) is not None:
            report.skip(name, why := skipped.get("message", ""))
            lacks_a_device |= "CUDA device" in why
        else:
            passed += 1
    if passed or failed:
        report.add("passed", passed)
        report.add("failed", failed)
    require(status.returncode == 0, f"pytest exited with status {status.returncode}")
    require(not job.on_gpu or (passed and not lacks_a_device), "there is a GPU, but the tests did not use it")


def kernels(job: Job, report: Report) -> None:
    config = recipe(job, "generator.engine=torch")
    model = Path(config.model)
    with capture_logs() as lines:
        report.add("the trainer uses", Learner(config, model, job.on_gpu).kernels)
        uvloop.run(load_engine(config, model, job.on_gpu))
    print(*lines, sep="\n")
    comparisons = [line for line in lines if "kernel" in line]
    names = dict.fromkeys(line["kernel"] for line in comparisons)
    refused = []
    for name in names:
        own = [line for line in comparisons if line["kernel"] == name]
        warnings = [line for line in own if line["log_level"] == "warning"]
        errors = [float(line["relative_error"]) for line in own if "relative_error" in line]
        figures: dict[str, object] = {"agrees": not warnings, "comparisons": len(own)}
        # A warning's own words are kept, because its error may be NaN, which JSON does not have.
        figures |= {"warning": warnings[0]} if warnings else {"worst_relative_error": max(errors)}
        report.add(name, figures)
        refused += [name] if warnings else []
    for name in GPU_KERNELS:
        if name not in names:
            report.skip(name, "not tried with this device and these packages")
    require(comparisons, "no kernel was compared")
    require(not refused, f"these kernels fail or disagree with the plain way: {', '.join(refused)}")
