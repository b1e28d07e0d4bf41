"""Reading a checkpoint's tensors as a live model holds them, a few at a time.

Some architectures have other names in memory than on disk, and some join tensors, such as a layer's experts.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

Readers = Mapping[str, Callable[[], Tensor]]  # by stored name


def converted_tensors(pretrained: Any, readers: Readers) -> Iterator[tuple[str, Tensor]]:
    """Each is read only when its turn comes. One that the model has no place for is not read at all."""
    state, prefix = pretrained.state_dict(), pretrained.base_model_prefix
    steps = get_model_conversion_mapping(pretrained)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    joined: dict[str, Any] = {}
    for stored in sorted(readers, key=dot_natural_key):  # so that experts are joined in order
        name, pattern = rename_source_key(stored, renamings, converters, prefix, state)
        if name not in state:
            name, pattern = stored, None
        if pattern is not None:
            if name not in joined:
                joined[name] = deepcopy(by_pattern[pattern])
            joined[name].add_tensor(name, stored, pattern, readers[stored])
        elif name in state:
            yield name, readers[stored]()
    for first, converter in joined.items():
        for name, tensor in converter.convert(first, model=pretrained, config=pretrained.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def converted_shapes(pretrained: Any, shapes: Mapping[str, list[int]]) -> dict[str, torch.Size]:
    """Those of `converted_tensors`, from the stored shapes. Empty if tensors to be joined do not fit."""
    readers = {name: partial(torch.empty, shape, device="meta") for name, shape in shapes.items()}
    try:
        return {name: tensor.shape for name, tensor in converted_tensors(pretrained, readers)}
    except (RuntimeError, ValueError, KeyError):
        return {}
