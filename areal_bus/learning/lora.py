"""LoRA in the trainer: fp32 matrices beside frozen weights, saved as a peft adapter or merged into them.

The layers are our own, under peft's names. Its own would round the matrices to the weights' precision, copy
each input to fp32, and take some targets to mean the routed experts.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.models.adapter_weights import LowRank, Matrices, merged, starting_matrices, write_matrices
from areal_bus.models.adapters import RECORD
from areal_bus.models.lora_targets import Layers, adapted_layers, features, is_transposed, kinds, peft_targets
from areal_bus.models.source import fingerprint
from areal_bus.models.starting_adapter import base_of, own_files, starting_adapter
from areal_bus.weights.tensors import Gather, is_sharded

_NAME = "default"  # peft's, for a model's only adapter


class LoraLinear(nn.Module):
    """`start` is this layer's part of an adapter that training goes on from."""

    start_down_RI: Tensor | None
    start_up_OR: Tensor | None

    def __init__(self, base_layer: Any, rank: int, scale: float, start: LowRank | None) -> None:
        super().__init__()
        self.base_layer, self.scaling = base_layer, {_NAME: scale}
        self.in_features, self.out_features = features(base_layer)
        self.is_as_at_the_start = False
        down, up = nn.Linear(self.in_features, rank, False), nn.Linear(rank, self.out_features, False)
        nn.init.kaiming_uniform_(down.weight, a=math.sqrt(5))  # a second draw, as peft makes
        nn.init.zeros_(up.weight)
        if start:
            down.weight.data[: len(start.down_RI)] = start.down_RI
            up.weight.data[:, : len(start.down_RI)] = start.up_OR / scale
        self.lora_A, self.lora_B = nn.ModuleDict({_NAME: down}), nn.ModuleDict({_NAME: up})
        self.register_buffer("start_down_RI", start.down_RI if start else None, persistent=False)
        self.register_buffer("start_up_OR", start.up_OR / scale if start else None, persistent=False)

    @property
    def weight(self) -> Any:
        """Some models ask their layers for a type or a device."""
        return self.base_layer.weight

    @property
    def bias(self) -> Any:
        return self.base_layer.bias

    def matrices(self) -> tuple[Any, Any]:
        return self.lora_A[_NAME].weight, self.lora_B[_NAME].weight

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.base_layer(inputs)
        down_RI, up_OR = (
            (self.start_down_RI, self.start_up_OR) if self.is_as_at_the_start else self.matrices()
        )
        if down_RI is None or up_OR is None:
            return outputs
        narrow = F.linear(inputs.to(outputs.dtype), down_RI.to(outputs.dtype)) * self.scaling[_NAME]
        return outputs + F.linear(narrow, up_OR.to(outputs.dtype))


def plan_lora(pretrained: Any, config: Config, model: Path) -> tuple[Layers, Matrices]:
    """The layers to adapt, and the starting adapter's matrices, which must fit within the new ones."""
    layers, start = adapted_layers(pretrained, config, model), starting_matrices(pretrained, model)
    goes_on = f"model {config.model} is an adapter, which LoRA goes on training"
    otherwise = "or start from a model that has it merged in, such as a run's final/"
    if (rank := max((len(pair.down_RI) for pair in start.values()), default=0)) > (config.lora.rank or 0):
        raise UserError(f"{goes_on}, and its rank is {rank}. Set lora.rank to at least that, {otherwise}.")
    if others := [name for name in start if name not in layers]:
        raise UserError(
            f"{goes_on}, and it also adapts {others[0]}. Add {', '.join(kinds(others))} to lora.targets "
            f"(a tower needs images.train_tower=true), {otherwise}."
        )
    return layers, start


class Lora:
    """It freezes the model, and puts a `LoraLinear` in place of each target. `dtype` is the run's."""

    def __init__(self, pretrained: Any, config: Config, model: Path, dtype: torch.dtype) -> None:
        rank = config.lora.rank
        assert rank
        self.is_published_alone = config.lora.publish == "adapter"
        self._rank, self._alpha, self._dtype = rank, config.lora.alpha or 2 * rank, dtype
        targets, start = plan_lora(pretrained, config, model)
        base, adapter = base_of(model, config.model, config.model_revision), starting_adapter(model)
        self._settings = {
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "lora_alpha": self._alpha,
            "target_modules": peft_targets(pretrained, targets),
            "fan_in_fan_out": any(map(is_transposed, targets.values())),
        }
        record = {"dtype": str(dtype).removeprefix("torch."), "base_fingerprint": fingerprint(base.folder)}
        inherited = own_files(adapter, base.folder) if adapter else []
        self._files = {path.name: path.read_bytes() for path in inherited} | {
            RECORD: json.dumps(record).encode()
        }
        pretrained.requires_grad_(False)
        torch.manual_seed(config.seed)  # the same on every rank, and in a replay
        self._layers: dict[str, LoraLinear] = {}
        for name, target in targets.items():
            layer = self._layers[name] = LoraLinear(target, rank, self._alpha / rank, start.get(name))
            if not layer.weight.is_meta:
                layer.to(layer.weight.device)
            pretrained.set_submodule(name, layer.eval())

    @contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """The model is the KL reference meanwhile. No tensor changes, because a write may be reading them."""
        try:
            for layer in self._layers.values():
                layer.is_as_at_the_start = True
            yield
        finally:
            for layer in self._layers.values():
                layer.is_as_at_the_start = False

    def hold_matrices(self, gather: Gather) -> None:
        """Call it after sharding, before any write. In mid-step, FSDP puts other tensors in the layers."""
        self._gather = gather
        self._held = {name: layer.matrices() for name, layer in self._layers.items()}

    def plain(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name.replace(".base_layer.", "."): value for name, value in state.items() if ".lora_" not in name
        }

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        layer = name.removesuffix(".weight")
        if layer not in self._layers:
            return tensor
        down_RI, up_OR = self._matrices(layer)
        if tensor.is_meta:  # this rank only takes part in gathering
            return tensor
        pair = LowRank(down_RI, up_OR * (self._alpha / self._rank))
        return merged(tensor, pair, layer, self._dtype, is_transposed(self._layers[layer].base_layer))

    def largest_update(self, largest_weight: float) -> float:
        """A bound on what merging adds, and on its product, if no entry of a matrix is above that."""
        return largest_weight * largest_weight * max(self._alpha, self._rank)

    def save(self, folder: Path | None) -> None:
        """Every rank takes part, and the one with a folder writes."""
        matrices = {name: self._matrices(name) for name in self._layers}
        if folder:
            write_matrices(folder, matrices, **self._settings)
            for name, content in self._files.items():
                (folder / name).write_bytes(content)

    def _matrices(self, layer: str) -> LowRank:
        down_RI, up_OR = (
            self._gather(matrix, torch.float32) if is_sharded(matrix) else matrix.detach()
            for matrix in self._held[layer]
        )
        return LowRank(down_RI, up_OR)
