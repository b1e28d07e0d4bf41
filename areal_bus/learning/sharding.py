"""Putting each rank's shard of the weights on its device, with FSDP2."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from areal_bus.learning.policy import Policy
from areal_bus.models.mapped import stored_rows


def shard(policy: Policy, device: torch.device, compute_dtype: torch.dtype, ranks: int) -> None:
    """A layer at a time, from weights that are still in their files. A rank reads only its own rows.

    Trained weights become fp32 masters, and frozen ones take the computing precision. What no layer holds is
    sharded last and together, which keeps tied embeddings tied.
    """
    mesh = init_device_mesh(device.type, (ranks,))
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    modules: list[nn.Module] = [*reversed(policy.layers()), policy]
    for module in modules:
        for weight in module.parameters():
            if not isinstance(weight, DTensor):
                dtype = torch.float32 if weight.requires_grad else compute_dtype
                _read_own_rows(weight, device, dtype, mesh.get_local_rank(), ranks)
        fully_shard(module, mesh=mesh, mp_policy=precision)


def drop_gathered_weights(policy: nn.Module) -> None:
    """FSDP keeps the root's gathered weights for a backward pass. Without one, they would go stale."""
    if isinstance(policy, FSDPModule):
        policy.reshard()


def _read_own_rows(
    weight: nn.Parameter, device: torch.device, dtype: torch.dtype, rank: int, ranks: int
) -> None:
    """FSDP then copies those rows, and drops the rest. On a CPU, rows never written take no memory."""
    size = -(-len(weight) // ranks)
    rows, whole = slice(rank * size, (rank + 1) * size), torch.empty(weight.shape, dtype=dtype, device=device)
    if rows.start < len(weight):
        whole[rows] = stored_rows(weight, rows)
    weight.data = whole
