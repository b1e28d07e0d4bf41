"""The learning rate's schedule."""

import math

from areal_bus.config.schema import TrainConfig


def lr_share(train: TrainConfig, step: int) -> float:
    """The share of the peak at `step`, counted from 1. No step gets 0."""
    if step <= train.warmup_steps:
        return step / train.warmup_steps
    done = (step - train.warmup_steps - 1) / max(train.steps - train.warmup_steps, 1)
    left = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.lr_decay]
    return train.final_lr_share + (1 - train.final_lr_share) * left
