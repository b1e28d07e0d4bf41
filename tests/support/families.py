"""The families of models that have fast paths on a CPU."""

import pytest
import torch

from areal_bus.models import onednn
from tests.support.batches import trainable_copy
from tests.support.models import make_model

FAMILIES = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2},
}
DTYPES = ["float32", "bfloat16"]
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def model_with_uneven_norms(folder, kind, seed=0):
    """Norms start as ones, which would hide code that left them out."""
    model = trainable_copy(make_model(folder, kind, seed, **FAMILIES[kind]))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


def use_onednn(monkeypatch):
    """Whatever the cores are, and however small the layer."""
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(onednn, "is_faster", lambda: True)


def kernels_in(logs, level):
    return [entry["kernel"] for entry in logs if entry["log_level"] == level and "kernel" in entry]
