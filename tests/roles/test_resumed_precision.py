"""Under `dtype: auto`, a run keeps its precision on any machine."""

import json

import pytest

from areal_bus.models.source import text_config
from tests.support.processes import until
from tests.support.runs import WORKERS, succeed


def on_cores_that_prefer(precision):
    from areal_bus.engines import torch_engine
    from areal_bus.models import causal

    causal.cpu_precision = lambda _: precision
    choose = torch_engine.compute_dtype

    def choose_and_tell(*arguments):
        print(dtype := choose(*arguments), flush=True)
        return dtype

    torch_engine.compute_dtype = choose_and_tell


@pytest.mark.parametrize(("first", "later"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_run_resumes_in_the_precision_in_which_it_began(run, first, later):
    for steps, preferred in ((1, first), (2, later)):
        controller = run.controller(f"train.steps={steps}")
        workers = {role: run.worker(role, prepare=(on_cores_that_prefer, preferred)) for role in WORKERS}
        succeed([controller, *workers.values()])
        assert workers["generator"].out.split() == [f"torch.{first}"]
        assert text_config(run.folder.weights(steps))["dtype"] == first


def test_a_generator_that_joins_late_takes_the_runs_precision(run):
    run.controller("train.steps=9999")
    for role in WORKERS:
        run.worker(role, prepare=(on_cores_that_prefer, "float32"))
    run.wait_for_step(1)
    until(lambda: json.loads(run.folder.status.read_text())["version"])
    run.wait_for_step(len(run.metrics()) + 2)
    late = run.worker("generator", prepare=(on_cores_that_prefer, "bfloat16"))
    late.wait_for_log("engine loaded")
    assert late.out.split() == ["torch.float32"]
