"""Linear layers through oneDNN."""

import copy
import subprocess
import sys

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.models import onednn
from tests.support.families import kernels_in, needs_onednn, use_onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(1, 37), (5,), (1, 0)])
def test_onednn_gives_a_linear_layers_own_outputs_and_gradients(monkeypatch, rows, bias, frozen):
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    torch.manual_seed(0)
    plain = torch.nn.Linear(256, 320, bias=bias).requires_grad_(not frozen)
    ours = copy.deepcopy(plain)
    onednn.take_over_linear_layers(ours)
    inputs, results = torch.randn(*rows, 512)[..., ::2].requires_grad_(), []
    for layer in (plain, ours):
        with torch.profiler.profile() as profile:
            outputs = layer(inputs)
        used = any("_linear_pointwise" in event.name for event in profile.events())
        assert used == (layer is ours and inputs.numel() > 0)
        wanted = [inputs] if frozen else [inputs, *layer.parameters()]
        results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), wanted)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@needs_onednn
def test_a_checkpoint_in_fp16_does_not_turn_onednn_off(tmp_path, monkeypatch):
    use_onednn(monkeypatch)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    with capture_logs() as logs:
        onednn.take_over_linear_layers(torch.nn.Linear(64, 64).half())
    assert kernels_in(logs, "debug") == ["oneDNN"] and torch.backends.mkldnn.enabled


MANY_SHAPES = """
from areal_bus.system.devices import keep_freed_memory
keep_freed_memory()
import psutil, torch
from areal_bus.models import onednn
onednn.is_faster, layer, sizes = lambda: True, torch.nn.Linear(512, 512), []
for tokens in range(400, 100, -1):
    onednn.linear(layer, torch.ones(tokens, 512, requires_grad=True)).sum().backward()
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[20])
"""


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.mkldnn.is_available(), reason="oneDNN")
@pytest.mark.slow
def test_a_cpu_trainers_memory_does_not_grow_with_the_shapes_that_it_has_seen():
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES])) < 10e6
