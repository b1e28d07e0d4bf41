"""Merging an adapter into a checkpoint's tensors, as one of vLLM's workers reads them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from areal_bus.errors import UserError
from areal_bus.models.adapter_weights import merged, read_matrices, short_name
from areal_bus.models.adapters import MERGE_IT, read_settings


def with_adapter(
    stored: Iterable[tuple[str, Tensor]], adapter: Path, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    left = {f"{short_name(layer)}.weight": (layer, pair) for layer, pair in read_matrices(adapter).items()}
    transposed = read_settings(adapter)["fan_in_fan_out"]
    for name, tensor in stored:
        is_plain = tensor.is_floating_point() and tensor.itemsize > 1
        if is_plain and (found := left.pop(short_name(name), None)):
            layer, pair = found
            tensor = merged(tensor.to(dtype), pair, layer, dtype, transposed).to(dtype)
        yield name, tensor
    if left:
        raise UserError(
            f"the adapter cannot be merged for vLLM: its base has no unquantised tensor {min(left)}. "
            f"{MERGE_IT} Or set generator.engine=torch."
        )
