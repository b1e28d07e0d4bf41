"""LoRA through peft. Versions are published merged, so no engine needs to know."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.weights.tensors import Gather, is_sharded

_NAME = "default"  # peft's, for a model's only adapter


class Lora:
    def __init__(self, pretrained: Any, config: Config) -> None:
        rank, alpha, targets = config.lora.rank, config.lora.alpha, config.lora.targets
        assert rank
        wanted = [targets] if isinstance(targets, str) else targets
        self._alpha = alpha or 2 * rank
        self._settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=self._alpha,
            target_modules="all-linear" if wanted in (None, ["all-linear"]) else wanted,
        )
        head = pretrained.get_output_embeddings()
        torch.manual_seed(config.seed)  # the same on every rank, and in a replay
        try:
            with warnings.catch_warnings(action="ignore"):
                peft.inject_adapter_in_model(self._settings, pretrained)
        except ValueError as error:
            raise UserError(f"lora.targets: {error}") from None
        self._settings.base_model_name_or_path = config.model
        self._settings.revision = config.model_revision
        modules, lora = pretrained.named_modules(), peft.tuners.lora
        self._layers = {name: module for name, module in modules if isinstance(module, lora.LoraLayer)}
        for name, layer in self._layers.items():
            if not isinstance(layer, lora.Linear) or layer.base_layer is head:
                raise UserError(
                    f"lora.targets: {name} cannot be adapted. Name linear layers other than the head."
                )
        for target in set(wanted or ()) - {"all-linear"}:
            if not any(f".{name}".endswith(f".{target}") for name in self._layers):
                raise UserError(f'lora.targets: the model has no linear layer called "{target}".')

    def hold_matrices(self, gather: Gather) -> None:
        """Call it after sharding, before any write. In mid-step, FSDP puts other tensors in the layers."""
        self._gather = gather
        self._held = {
            name: (layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight)
            for name, layer in self._layers.items()
        }

    def plain(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name.replace(".base_layer.", "."): value for name, value in state.items() if ".lora_" not in name
        }

    def update(self, name: str) -> Tensor | None:
        if not name.endswith(".weight") or not (layer := self._layers.get(name.removesuffix(".weight"))):
            return None
        down, up = self._matrices(name.removesuffix(".weight"))
        update: Tensor = up @ down * layer.scaling[_NAME]
        return update.T if layer.fan_in_fan_out else update

    def largest_update(self, largest_weight: float) -> float:
        """A bound on `update`, and on the product within it, if no entry of a matrix is above that."""
        return largest_weight * largest_weight * max(self._alpha, int(self._settings.r))

    def save(self, folder: Path | None) -> None:
        """Every rank takes part, and the one with a folder writes."""
        tensors = {
            f"base_model.model.{name}.lora_{letter}.weight": matrix
            for name in self._layers
            for letter, matrix in zip("AB", self._matrices(name), strict=True)
        }
        if folder:
            self._settings.save_pretrained(str(folder))
            tensors = {name: matrix.cpu().contiguous() for name, matrix in tensors.items()}
            save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})

    def _matrices(self, layer: str) -> tuple[Tensor, Tensor]:
        down, up = (
            self._gather(matrix, torch.float32) if is_sharded(matrix) else matrix.detach().float()
            for matrix in self._held[layer]
        )
        return down, up
