"""The trainer's vision tower: frozen or trained, checked at start-up, and counted in the memory it reserves.

A sharded tower lies in FSDP's root group. So ranks make the same collectives, whatever images each has.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from areal_bus.config.images import ImagesConfig
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.learning.policy import Policy
from areal_bus.learning.sharding import drop_gathered_weights
from areal_bus.learning.tokens import Tokens, dummy_tokens
from areal_bus.models.causal import CausalModel
from areal_bus.models.placed_images import placed_in_ids
from areal_bus.models.towers import tower_parameters, why_no_images
from areal_bus.models.vision_check import made_up_image, start_vision
from areal_bus.store.folder import RunFolder
from areal_bus.store.kept_images import read_image

_SIDES = [4096 >> halvings for halvings in range(8)]


def freeze_towers(model: CausalModel, config: ImagesConfig) -> None:
    """All but the vision tower, if that is trained. Nothing reaches one for sound."""
    if config.train_tower and (reason := why_no_images(model.pretrained)):
        raise UserError(f"images.train_tower is set, and the model takes no images: {reason}. Remove it.")
    for weight in tower_parameters(model.pretrained).values():
        weight.requires_grad_(False)
    for weight in model.vision.weights() if config.train_tower else ():
        weight.requires_grad_()


@torch.no_grad()
def prepare_vision(
    policy: Policy,
    config: Config,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    forward: Callable[[Tokens, Policy], object],
) -> None:
    """Every rank takes part. The check runs from a hook in a real pass, where sharded weights are whole."""
    model, vision = policy.model, policy.model.vision
    if why_no_images(model.pretrained):
        return
    vision.is_trained = any(weight.requires_grad for weight in vision.weights())
    vision.read_image = partial(read_image, RunFolder(config.output))

    def check(*_: Any) -> None:
        start_vision(model, folder, config.images, dtype)

    with policy.register_forward_pre_hook(check):
        forward(dummy_tokens(2, model.ordinary_ids(2), device), policy)
    drop_gathered_weights(policy)
    if config.images.train_tower and vision.refusal:
        raise UserError(f"images.train_tower is set, and the model takes no images: {vision.refusal}.")


def fill_with_images(tokens: Tokens, model: CausalModel, max_pixels: int) -> None:
    """Show as many of the largest image as fit in a made-up micro-batch, if the model takes any."""
    vision, longest = model.vision, max(segment.end for segment in tokens.segments)
    if vision.refusal:
        return
    sides = (min(side, math.isqrt(max_pixels)) for side in _SIDES)
    candidates = (vision.processor.ids(made_up_image((side, side))) for side in sides)
    if not (ids := next((ids for ids in candidates if len(ids) < longest), None)):
        return
    (largest,), before = placed_in_ids(ids), 0
    for number, segment in enumerate(tokens.segments):
        images = []
        for start in range(0, segment.end - len(ids), len(ids)):
            # A trained tower keeps activations for each distinct image, and a frozen one for none.
            digest = f"{number}/{start}" if vision.is_trained else largest.digest
            images.append(largest._replace(digest=digest, places=largest.places + start))
            tokens.pack.ids_T[before + start :][: len(ids)] = torch.from_numpy(np.array(ids))
        tokens.segments[number] = segment._replace(images=images)
        before += segment.end
