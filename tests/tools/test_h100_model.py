"""The model of an H100, and the memory figures that are held to it."""

import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from areal_bus import load_config
from areal_bus.cli.estimates import trainer_bytes
from areal_bus.models import precision
from tools.bench.h100_model.compiler import metered_compiler
from tools.bench.h100_model.dry_run import model_trainer
from tools.bench.h100_model.meter import BYTES_A_SECOND, Meter
from tools.bench.h100_model.recipes import RECIPES, Workload


@pytest.mark.slow
def test_only_fusion_that_the_compiler_makes_is_counted():
    def around_a_product(rows, weight):
        return ((rows.sin() + 1) @ weight).cos() * 2

    with metered_compiler(), FakeTensorMode(), Meter(vocabulary=0) as meter:
        weight, compiled = torch.empty(64, 64), torch.compile(around_a_product, dynamic=True)
        compiled(torch.empty(100, 64), weight)
        rows, passes = torch.empty(1 << 20, 64), []
        for function, kind in ((around_a_product, "layers, unfused"), (compiled, "layers, fused")):
            meter.restart()
            function(rows, weight)
            assert set(meter.seconds) == {kind, "layers, products"}
            assert meter.seconds["layers, products"] == pytest.approx(2 * rows.nbytes / BYTES_A_SECOND, 1e-3)
            passes.append(meter.seconds[kind] * BYTES_A_SECOND / rows.nbytes)
    # A read and a write for each of four steps, and then for each side of the product.
    assert passes == pytest.approx([8, 4])


@pytest.mark.parametrize(
    ("recipe", "fullest"),
    [
        ("math-1.5b", Workload(1024, 15873, 2, 1)),
        ("code-14b", Workload(1024, 7937, 4, 1)),
        pytest.param("math-30b-a3b", Workload(1024, 15873, 2, 1), marks=pytest.mark.families),
    ],
)
@pytest.mark.slow
def test_the_reserved_and_the_estimated_memory_are_those_of_a_full_micro_batch(recipe, fullest):
    shape, ranks, _ = RECIPES[recipe]
    config = load_config(recipe, ["output=unused", f"train.ranks={ranks}"])
    assert fullest.tokens == config.train.micro_batch_tokens
    modelled = model_trainer(config, shape | {"num_hidden_layers": 4}, [fullest])
    of_experts = ["grouped experts"] if "num_experts" in shape else []
    assert modelled["kernels"] == ["FlashAttention 2", "compiled layers", "fused head", *of_experts]
    peak = modelled["workloads"][0]["peak_bytes"]
    assert modelled["reserved_bytes"] == pytest.approx(peak, rel=0.03)
    assert modelled["estimated_bytes"] == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(("is_faster", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_estimate_for_a_cpu_is_in_the_precision_that_auto_takes(tmp_path, monkeypatch, is_faster, dtype):
    (tmp_path / "config.json").write_text(json.dumps(RECIPES["gsm8k-1gpu"].shape))
    monkeypatch.setattr(precision, "cores_are_faster_in_bf16", lambda: is_faster)
    sizes = {
        setting: trainer_bytes(load_config("quickstart", [f"dtype={setting}"]), tmp_path, 494 * 10**6, False)
        for setting in ("auto", "bfloat16", "float32")
    }
    assert sizes["bfloat16"] < sizes["float32"]
    assert sizes["auto"] == sizes[dtype]
