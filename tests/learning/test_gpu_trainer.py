"""The trainer on a real GPU. test_gpu_kernels.py runs the same path on a CPU."""

import pytest
import torch
from structlog.testing import capture_logs

from tests.support.batches import make_batch
from tests.support.bf16 import (
    REWARDS,
    ROUNDING,
    WINDOWS,
    assert_trains_as_plain_transformers,
    bf16_learner,
    gradient_of,
    relative_error,
)
from tests.support.models import make_model

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def tuned_learner(model, **settings):
    with capture_logs() as logs:
        learner = bf16_learner(model, on_gpu=True, **settings)
    assert not [line for line in logs if line["log_level"] == "warning"]
    assert learner.kernels[0].startswith("FlashAttention")
    assert learner.kernels[1:] == ["compiled layers", "fused head"]
    return learner


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ({"tie_word_embeddings": True}, {"temperature": 0.7}),
        (WINDOWS | {"use_sliding_window": True, "num_hidden_layers": 4}, {"activation_checkpointing": False}),
    ],
    ids=["recomputing", "windows"],
)
def test_a_gpu_trains_in_bf16_with_every_fast_kernel_as_plain_transformers_does(tmp_path, shape, settings):
    model, temperature = make_model(tmp_path, "qwen2", **shape), settings.get("temperature", 1.0)
    learner = tuned_learner(model, **settings)
    learner.reserve_memory(64)
    for seed in range(2):
        batch = make_batch(model, REWARDS, temperature, seed=seed)
        assert_trains_as_plain_transformers(learner, model, batch, temperature)


def test_compiling_does_not_change_a_gradient_with_entropies_and_a_reference_on_a_gpu(tiny_model):
    algorithm = {"average": "token", "kl_penalty": 0.1, "entropy_bonus": 0.5}
    compiled = tuned_learner(tiny_model, algorithm=algorithm)
    plain = bf16_learner(tiny_model, on_gpu=True, algorithm=algorithm, compile=False)
    plain.policy.head.fused = None
    for learner in (compiled, plain):
        learner.step(make_batch(tiny_model, REWARDS))
    assert relative_error(gradient_of(compiled.pretrained), gradient_of(plain.pretrained)) < ROUNDING
