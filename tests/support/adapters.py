"""Adapters as peft itself makes and loads them."""

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig

from areal_bus.models.loading import auto_class


@pytest.fixture(autouse=True)
def own_assets_cache(tmp_path, monkeypatch):
    """Where an adapter is linked to its base."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def base_model(folder):
    kind = auto_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def make_adapter(folder, base, seed=0, size=0.05, safe_serialization=True, **settings):
    import peft  # it takes seconds

    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(base_model(base), peft.LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=size)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return folder


def peft_model(adapter):
    """On the base that it names."""
    import peft

    base = base_model(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path)
    return peft.PeftModel.from_pretrained(base, adapter).eval()
