"""Letting small updates show in a model that was saved in bf16 and computes in it.

Each such weight starts in the middle of the fp32 values that round to it, so none changes until its updates
add up to half of bf16's spacing, which can take a short run's whole length. Started at a random place in
that interval, a weight changes with a probability in proportion to its update, so on average it moves as
far as the update asks. At the start, the rounded model is unchanged.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_HALF_SPACING = 1 << 15  # bf16 is the upper 16 bits of fp32


@torch.no_grad()
def dither(weights: Iterable[Tensor], seed: int) -> None:
    """For fp32 matrices on a CPU. The result does not depend on how they are sharded."""
    generator = torch.Generator().manual_seed(seed % (1 << 63))
    for weight in (matrix for matrix in weights if matrix.dim() > 1):
        offsets = torch.randint(
            1 - _HALF_SPACING, _HALF_SPACING, weight.shape, generator=generator, dtype=torch.int32
        )
        if isinstance(weight, DTensor):
            shards = distribute_tensor(offsets, weight.device_mesh, weight.placements, src_data_rank=None)
            weight, offsets = weight.to_local(), shards.to_local()
        if torch.equal(weight, weight.bfloat16()):
            weight.view(torch.int32).add_(offsets.mul_(weight != 0))
