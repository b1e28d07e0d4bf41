"""The largest magnitude in some tensors, found with no copy of them and one wait for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


@torch.no_grad()
def largest(tensors: Iterable[Tensor]) -> float:
    """Of this rank's shards. It is NaN if any value is."""
    shards = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    extremes = [extreme for shard in shards if shard.numel() for extreme in shard.aminmax()]
    return torch.stack(extremes).abs().max().item() if extremes else 0.0
