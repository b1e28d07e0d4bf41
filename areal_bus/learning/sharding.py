"""Putting the fp32 master weights on the ranks' devices, with FSDP2."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from areal_bus.learning.policy import Policy


def shard(policy: Policy, device: torch.device, compute_dtype: torch.dtype, ranks: int) -> None:
    """A layer at a time, from weights that are still mapped from their files.

    What no layer holds is sharded last and together, which keeps tied embeddings tied.
    """
    mesh = init_device_mesh(device.type, (ranks,))
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    modules: list[nn.Module] = [*reversed(policy.layers()), policy]
    for module in modules:
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(device).float()
        fully_shard(module, mesh=mesh, mp_policy=precision)


def drop_gathered_weights(policy: nn.Module) -> None:
    """FSDP keeps the root's gathered weights for a backward pass. Without one, they would go stale."""
    if isinstance(policy, FSDPModule):
        policy.reshard()
