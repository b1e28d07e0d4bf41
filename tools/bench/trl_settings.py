"""The settings of TRL's that are tried, to find its fastest on a machine."""

from collections.abc import Sequence
from typing import Any

# Changes to fp32 and a group at a time. Of two that set the same thing, the later holds.
CHANGES: dict[str, dict[str, Any]] = {
    "bf16-autocast": {"bf16": True},
    "bf16-weights": {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}},
    "eager-attention": {"model_init_kwargs": {"attn_implementation": "eager"}},
    "whole-batch": {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1},
    "half-group": {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True},
}
ASYNC_CHANGES: dict[str, dict[str, Any]] = {
    "bf16-autocast": {"bf16": True},
    "bf16-weights": {"bf16": True, "dtype": "bfloat16"},
    "one-trainer-thread": {"trainer_threads": 1},
    "64-at-once": {"max_concurrent_rollouts": 64},
}


def combined(names: Sequence[str], changes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in names:
        for key, value in changes[name].items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return settings
