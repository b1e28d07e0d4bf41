"""The trainer's fast paths on a CPU give plain transformers' gradient, and a wrong one is not used."""

import pytest
import torch
from structlog.testing import capture_logs

from areal_bus.learning import gradients, lean
from areal_bus.learning.learner import Learner
from areal_bus.models import onednn
from tests.support.batches import equation_5, learner_config, make_batch, plain_samples, trainable_copy
from tests.support.families import (
    DTYPES,
    FAMILIES,
    kernels_in,
    model_with_uneven_norms,
    needs_onednn,
    use_onednn,
)


def gradient_errors(folder, dtype="float32"):
    """Each weight's, relative to the size of its plain gradient. There are several micro-batches."""
    batch = make_batch(folder, [[1.0, 0.0, 0.0, 1.0], [0.2, 0.9, 0.4]], lag_noise=0.05)
    config = learner_config(folder, max_grad_norm=1e9, micro_batch_tokens=50, logits_chunk_tokens=16)
    learner = Learner(config.model_copy(update={"dtype": dtype}), folder, on_gpu=False)
    reference = trainable_copy(folder)
    equation_5(reference, reference, plain_samples(batch)).backward()
    learner.step(batch)
    pairs = list(zip(learner.pretrained.parameters(), reference.parameters(), strict=True))
    assert all(ours.dtype == torch.float32 for ours, _ in pairs)
    return learner, [((ours.grad - plain.grad).norm() / plain.grad.norm()).item() for ours, plain in pairs]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.slow
def test_lean_layers_and_the_fused_head_give_the_plain_gradient(kind, dtype, tmp_path):
    learner, errors = gradient_errors(model_with_uneven_norms(tmp_path, kind), dtype)
    assert learner.kernels == ["lean layers", "fused head"]
    assert max(errors) < (1e-4 if dtype == "float32" else 0.06)


@needs_onednn
def test_lean_layers_through_onednn_give_the_plain_gradient(tmp_path, monkeypatch):
    use_onednn(monkeypatch)
    learner, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"))
    assert "lean layers" in learner.kernels and max(errors) < 1e-4


def test_wrong_lean_layers_are_named_and_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(lean, "weight_gradient", lambda weight, *_: torch.ones_like(weight))
    with capture_logs() as logs:
        learner, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"))
    assert kernels_in(logs, "warning") == ["lean layers"]
    assert learner.kernels == ["fused head"] and max(errors) < 1e-4


def test_the_start_up_comparisons_reach_the_code_that_adds_to_a_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "_add_in_blocks", lambda total, part: total.sub_(part))
    with capture_logs() as logs:
        _, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"), "bfloat16")
    assert kernels_in(logs, "warning") == ["lean layers", "fused head"] and max(errors) < 0.06


@needs_onednn
def test_a_wrong_onednn_is_named_and_not_used(tmp_path, monkeypatch):
    use_onednn(monkeypatch)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # so that it is put back
    monkeypatch.setattr(onednn, "_product", lambda left, right: (left @ right.T).flip(0))
    with capture_logs() as logs:
        _, errors = gradient_errors(model_with_uneven_norms(tmp_path, "llama"))
    assert kernels_in(logs, "warning") == ["oneDNN"] and max(errors) < 1e-4


@pytest.mark.parametrize(("tokens", "expected"), [(5, [5]), (16, [8, 8, 8]), (10, [2, 8, 2])])
def test_the_head_keeps_a_whole_chunks_logits_and_computes_only_the_rest_again(
    tiny_model, monkeypatch, tokens, expected
):
    learner = Learner(learner_config(tiny_model, logits_chunk_tokens=8), tiny_model, on_gpu=False)
    weight, product, sizes = learner.pretrained.lm_head.weight, onednn.product, []

    def recording(left, right):
        if right.shape == weight.shape and right.is_contiguous():
            sizes.append(len(left))
        return product(left, right)

    monkeypatch.setattr(onednn, "product", recording)
    hidden = torch.randn(tokens, weight.shape[1], requires_grad=True)
    learner.policy.head(hidden, torch.arange(tokens)).sum().backward()
    assert sizes == expected
