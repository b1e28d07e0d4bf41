"""Adding to a weight's gradient in place, which saves a temporary tensor of the weight's size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from areal_bus.models import onednn, self_check

_CPU_BLOCK = 1 << 20  # values


def multiplying_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def weight_gradient(
    weight_OI: Tensor, gradient_TO: Tensor, inputs_TI: Tensor, so_far_OI: Tensor | None = None
) -> Tensor | None:
    """What a linear layer's backward pass returns for its weight: None, if `weight.grad` has taken it.

    A layer that works in chunks passes the last chunk's result as `so_far_OI`.
    """
    if not weight_OI.requires_grad:
        return None
    if weight_OI.grad is not None and weight_OI.grad.dtype == gradient_TO.dtype:
        onednn.add_product(weight_OI.grad, gradient_TO.T, inputs_TI.T)
        return None
    if weight_OI.grad is not None and _adds_in_blocks(weight_OI):
        _add_in_blocks(weight_OI.grad, onednn.product(gradient_TO.T, inputs_TI.T))
        return None
    if so_far_OI is None:
        return onednn.product(gradient_TO.T, inputs_TI.T)
    onednn.add_product(so_far_OI, gradient_TO.T, inputs_TI.T)
    return so_far_OI


def with_added_gradients(output: Tensor, inputs: Tensor, weights: Sequence[Tensor]) -> self_check.Results:
    """As `self_check.with_gradients`, but the weights have a gradient to add to, as in training."""
    trained = [weight for weight in weights if weight.requires_grad]
    before = [weight.grad for weight in trained]
    added = [torch.zeros_like(weight) for weight in trained]
    try:
        for weight, gradient_so_far in zip(trained, added, strict=True):
            weight.grad = gradient_so_far
        found, to_inputs, *returned = self_check.with_gradients(output, [inputs, *trained])
        return [found, to_inputs, *map(torch.add, added, returned)]
    finally:
        for weight, gradient in zip(trained, before, strict=True):
            weight.grad = gradient


def _adds_in_blocks(weight: Tensor) -> bool:
    return weight.is_cpu


def _add_in_blocks(total_OI: Tensor, part_OI: Tensor) -> None:
    """A CPU first copies `part_OI` into the total's precision. The copy of one block fits in its cache."""
    rows = max(_CPU_BLOCK // total_OI.shape[1], 1)
    for total, part in zip(total_OI.split(rows), part_OI.split(rows), strict=True):
        total += part
