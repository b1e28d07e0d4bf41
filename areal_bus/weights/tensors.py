"""Saving a live model as a Hugging Face folder, and loading such a folder into one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from areal_bus.models.causal import load_pretrained
from areal_bus.models.source import weight_files
from areal_bus.models.stored import converted_shapes, converted_tensors
from areal_bus.weights.base_model import BaseModel
from areal_bus.weights.streaming import stream_to_file

SHARD_BYTES = 1 << 30
Gather = Callable[[Tensor, torch.dtype], Tensor]  # makes a sharded tensor whole, on the writing rank at least


class Adapter(Protocol):
    is_published_alone: bool  # whether a version holds only the adapter

    def plain(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The base model's tensors, under the names that they have without the adapter."""

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """The whole tensor of that name, with what the adapter adds to it. Every rank takes part."""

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
        base: BaseModel,
        dtype: torch.dtype,
        ranks: int,
        writes: bool,
        adapter: Adapter | None,
        gather: Gather,
    ) -> None:
        self.base, self.writes, self.adapter = base, writes, adapter
        self._pretrained, self._dtype, self._gather = pretrained, dtype, gather
        tensors = _distinct_tensors(pretrained)
        self._tied = {name: tensor for name, tensor in _state(pretrained).items() if name not in tensors}
        tensors = adapter.plain(tensors) if adapter else tensors
        limit = SHARD_BYTES // dtype.itemsize
        if ranks > 1:
            limit = min(limit, sum(tensor.numel() for tensor in tensors.values()) // (2 * ranks))
        self._shards = list(_shards(tensors, limit))

    def assist(self) -> None:
        for shard in self._shards:
            for name, tensor in shard.items():
                self._gathered(name, tensor)

    def untrained_tensors(self) -> dict[str, Tensor]:
        written = [name for shard in self._shards for name in self._layout(shard)]
        return self.base.untrained_tensors(written, self._layout(self._tied))

    def save(self, folder: Path) -> None:
        parts = [(self._layout(shard), self._stored_tensors(shard)) for shard in self._shards]
        if untrained := self.untrained_tensors():
            parts.append((untrained, iter(untrained.items())))
        count = len(parts)
        weight_map: dict[str, str] = {}
        for number, (layout, tensors) in enumerate(parts, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            stream_to_file(folder / name, layout, tensors)
            weight_map |= dict.fromkeys(layout, name)
        if count > 1:
            total_bytes = sum(tensor.nbytes for layout, _ in parts for tensor in layout.values())
            index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        self.base.write_files(folder, self._dtype, type(self._pretrained).__name__)

    def _layout(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Empty tensors, as stored. Some architectures have other names and shapes there than in memory."""
        empty = {
            name: torch.empty(tensor.shape, dtype=self._stored_dtype(tensor), device="meta")
            for name, tensor in tensors.items()
        }
        return dict(revert_weight_conversion(self._pretrained, empty))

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
        found = self._gather(tensor, self._stored_dtype(tensor)) if is_sharded(tensor) else tensor.detach()
        return self.adapter.merged(name, found) if self.adapter else found


@torch.no_grad()
def load_into(pretrained: Any, folder: Path) -> None:
    """In place, so that tied weights stay tied and the device holds one copy. No tensor may be missing."""
    targets = _distinct_tensors(pretrained)
    paths = [path for path in weight_files(folder) if path.suffix == ".safetensors"]
    with ExitStack() as stack:
        # The default backend leaks a little with every tensor.
        files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in paths]
        holders = {name: file for file in files for name in list(file.keys())}
        shapes = {name: file.get_slice(name).get_shape() for name, file in holders.items()}
        readers = {name: partial(file.get_tensor, name) for name, file in holders.items()}

        def fits(found: Mapping[str, Sequence[int]]) -> bool:
            """A file may hold more, such as a drafting head. Shapes count, because a copy broadcasts."""
            return all(name in found and (*found[name],) == held.shape for name, held in targets.items())

        if fits(shapes) and not _is_converted(pretrained):
            for name, target in targets.items():
                target.copy_(readers[name]())
            return
        if fits(converted_shapes(pretrained, shapes)):
            for name, tensor in converted_tensors(pretrained, readers):
                if name in targets:
                    targets[name].copy_(tensor)
            return
    # Weights in torch's own format. For anything else, this names what is wrong with the folder.
    pretrained.load_state_dict(load_pretrained(folder, pretrained.dtype).state_dict())


def _is_converted(pretrained: Any) -> bool:
    """Whether loading reshaped some tensors, which can leave their names as they were."""
    return any(hasattr(step, "operations") for step in getattr(pretrained, "_weight_conversions", None) or ())


def _state(pretrained: Any) -> dict[str, Tensor]:
    return dict(pretrained.state_dict(keep_vars=True))


def _distinct_tensors(pretrained: Any) -> dict[str, Tensor]:
    """The state without the second name of each tied weight."""
    state = _state(pretrained)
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
