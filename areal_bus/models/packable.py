"""Whether many sequences can share a row of tokens, as far as a model's class and config show."""

from typing import Any

from areal_bus.models.linear_attention import LAYER_TYPE, LinearAttention

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def why_not_packed(pretrained: Any, linear: LinearAttention) -> str | None:
    """None if packing is worth trying. It reads no weights, so that `check` can ask."""
    config = pretrained.config.get_text_config()
    supported = _PLAIN_LAYERS | ({LAYER_TYPE} if linear.count else set())
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - supported):
        return f"its {' and '.join(others)} layers cannot be kept apart by sequence"
    # Models with gated delta nets pass keywords on to their layers too, but do not declare it.
    if not (pretrained.is_backend_compatible() or linear.count):
        return "its layers do not use transformers' attention interface"
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4, where it shows past thousands of tokens
        return "it scales queries by their place in the row"
    return None
