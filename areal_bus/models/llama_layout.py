"""Recognising the models whose layers are exactly Llama's, for which CPUs have hand-fused code."""

from typing import Any

from torch import nn

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


def has_llama_layout(pretrained: Any) -> bool:
    """RMS norms, rotary attention and a gated SiLU MLP with no biases, and no adapter on any of them."""
    config = pretrained.config.get_text_config()
    has_biases = getattr(config, "mlp_bias", False)
    if config.model_type not in _FAMILIES or config.hidden_act != "silu" or has_biases:
        return False
    projections = (
        module for name, module in pretrained.get_decoder().named_modules() if name.endswith("_proj")
    )
    return all(type(module) is nn.Linear for module in projections)
