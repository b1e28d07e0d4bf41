"""Saving a live model as a Hugging Face folder, and loading such a folder into one."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from areal_bus.models.causal import load_pretrained
from areal_bus.models.source import weight_files
from areal_bus.weights.streaming import stream_to_file

SHARD_BYTES = 1 << 30
Gather = Callable[[Tensor, torch.dtype], Tensor]  # makes a sharded tensor whole, on the writing rank at least


class Adapter(Protocol):
    def plain(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The base model's tensors, under the names that they have without the adapter."""

    def update(self, name: str) -> Tensor | None:
        """What the adapter adds to the tensor of that name, if anything."""

    def save(self, folder: Path | None) -> None: ...


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_sharded(tensor: Tensor) -> bool:
    # By name, because importing DTensor would cost every generator a second.
    return hasattr(tensor, "full_tensor")


class Snapshot:
    """A model on its way to disk, a layer at a time, so that no rank ever has a copy of it all.

    It holds the model's tensors, not their values. Gathering a sharded one takes every rank: the one that
    `writes` calls `save`, and the others `assist`.
    """

    def __init__(
        self,
        pretrained: Any,
        dtype: torch.dtype,
        ranks: int,
        writes: bool,
        adapter: Adapter | None,
        gather: Gather,
    ) -> None:
        self.writes, self.adapter = writes, adapter
        self._pretrained, self._dtype, self._gather = pretrained, dtype, gather
        tensors = _distinct_tensors(pretrained)
        tensors = adapter.plain(tensors) if adapter else tensors
        limit = SHARD_BYTES // dtype.itemsize
        if ranks > 1:
            limit = min(limit, sum(tensor.numel() for tensor in tensors.values()) // (2 * ranks))
        self._shards = list(_shards(tensors, limit))

    def assist(self) -> None:
        for shard in self._shards:
            for name, tensor in shard.items():
                self._gathered(name, tensor)

    def save(self, folder: Path) -> None:
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        total_bytes = 0
        for number, shard in enumerate(self._shards, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            sizes = self._save_shard(shard, folder / name)
            weight_map |= dict.fromkeys(sizes, name)
            total_bytes += sum(sizes.values())
        if count > 1:
            index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        config = copy.deepcopy(self._pretrained.config)
        config.dtype, config.architectures = self._dtype, [type(self._pretrained).__name__]
        config.get_text_config().dtype = self._dtype
        config.save_pretrained(folder)

    def _save_shard(self, shard: dict[str, Tensor], path: Path) -> dict[str, int]:
        empty = {
            name: torch.empty(tensor.shape, dtype=self._stored_dtype(tensor), device="meta")
            for name, tensor in shard.items()
        }
        # Some architectures are stored under other names and shapes than they have in memory.
        layout = revert_weight_conversion(self._pretrained, empty)
        stream_to_file(path, layout, self._stored_tensors(shard))
        return {name: tensor.nbytes for name, tensor in layout.items()}

    def _stored_tensors(self, shard: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        # A conversion copies tensors, and so does merging, for which a GPU has no room in mid-step.
        on_host = self.adapter or _is_converted(self._pretrained)
        for layer in _layers(shard):
            tensors = {}
            for name, tensor in layer.items():
                found = self._gathered(name, tensor)
                tensors[name] = found.to(self._stored_dtype(tensor)).cpu() if on_host else found
            yield from revert_weight_conversion(self._pretrained, tensors).items()

    def _stored_dtype(self, tensor: Tensor) -> torch.dtype:
        return self._dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype

    def _gathered(self, name: str, tensor: Tensor) -> Tensor:
        update = self.adapter.update(name) if self.adapter else None
        dtype = self._stored_dtype(tensor) if update is None else tensor.dtype
        found = self._gather(tensor, dtype) if is_sharded(tensor) else tensor.detach()
        return found if update is None else found + update


@torch.no_grad()
def load_into(pretrained: Any, folder: Path) -> None:
    """In place, so that tied weights stay tied and the device holds one copy."""
    targets = _distinct_tensors(pretrained)
    with ExitStack() as stack:
        # The default backend leaks a little with every tensor.
        files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in weight_files(folder)]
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


def _shards(tensors: dict[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for layer in _layers(tensors):
        if shard and sum(tensor.numel() for tensor in shard.values()) >= limit:
            yield shard
            shard = {}
        shard |= layer
    yield shard


def _layers(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """A layer is never split, because a conversion may join its tensors."""
    for _, names in groupby(tensors, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        yield {name: tensors[name] for name in names}
