"""Between a live model and a Hugging Face folder."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from areal_bus.models.causal import load_pretrained
from areal_bus.models.source import weight_files

SHARD_BYTES = 1 << 30


def save_model(pretrained: Any, folder: Path, dtype: torch.dtype) -> None:
    """Writes shard by shard, so that no second copy of the whole model is made."""
    shards = list(_shards(_distinct_tensors(pretrained), dtype))
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(shards, 1):
        name = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        tensors = {key: _for_saving(tensor, dtype) for key, tensor in shard.items()}
        # Some architectures are stored under other names and shapes than they have in memory.
        tensors = {
            key: each.contiguous() for key, each in revert_weight_conversion(pretrained, tensors).items()
        }
        save_file(tensors, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(pretrained.config)
    config.dtype, config.architectures = dtype, [type(pretrained).__name__]
    config.save_pretrained(folder)


@torch.no_grad()
def load_into(pretrained: Any, folder: Path) -> None:
    """In place, so that tied weights stay tied and the device holds one copy."""
    targets = _distinct_tensors(pretrained)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        holders = {name: file for file in files for name in list(file.keys())}
        if holders.keys() == targets.keys() and not _is_converted(pretrained):
            for name, target in targets.items():
                target.copy_(holders[name].get_tensor(name))
            return
    pretrained.load_state_dict(load_pretrained(folder, pretrained.dtype).state_dict())


def _is_converted(pretrained: Any) -> bool:
    """Whether loading reshaped some tensors, which can leave their names as they were."""
    return any(hasattr(step, "operations") for step in getattr(pretrained, "_weight_conversions", None) or ())


def _distinct_tensors(pretrained: Any) -> dict[str, Tensor]:
    """The state without the second name of each tied weight."""
    state: dict[str, Tensor] = pretrained.state_dict(keep_vars=True)
    aliases = {
        alias
        for alias, source in pretrained.all_tied_weights_keys.items()
        if state.get(alias) is state[source]
    }
    return {name: tensor for name, tensor in state.items() if name not in aliases}


def _for_saving(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype).cpu()


def _shards(tensors: dict[str, Tensor], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """A layer is never split, because a conversion may join its tensors."""
    shard: dict[str, Tensor] = {}
    for _, names in groupby(tensors, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        if sum(tensor.numel() for tensor in shard.values()) * dtype.itemsize >= SHARD_BYTES:
            yield shard
            shard = {}
        shard |= {name: tensors[name] for name in names}
    yield shard
