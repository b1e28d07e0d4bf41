"""An adapter in the torch engine. Its product is added to each layer's output, so no weight changes."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from areal_bus.models.adapter_weights import Matrices, matrices_for, starting_matrices
from areal_bus.models.adapters import is_adapter


class LiveAdapter:
    """`model` is the folder that the weights came from. It is the base of every later adapter."""

    def __init__(self, pretrained: Any, model: Path) -> None:
        self._pretrained, self._model, self._weights = pretrained, model, model
        self._hooks: dict[Any, RemovableHandle] = {}
        self._install(starting_matrices(pretrained, model))

    def weights_for(self, version: Path) -> Path | None:
        """The folder whose weights must be loaded for that version, if any."""
        if not is_adapter(version):
            return version
        return None if self._weights == self._model else self._model

    def follow(self, version: Path) -> None:
        """Take that version's adapter, or none if it is a merged model. Load `weights_for` it first."""
        if is_adapter(version):
            self._weights = self._model
            self._install(matrices_for(self._pretrained, version))
        else:
            self._weights = version
            self._install(starting_matrices(self._pretrained, version))

    def _install(self, matrices: Matrices) -> None:
        for layer, hook in self._hooks.items():
            hook.remove()
            del layer.adapter_down_RI, layer.adapter_up_OR
        self._hooks = {}
        device, dtype = self._pretrained.device, self._pretrained.dtype
        for name, (down_RI, up_OR) in matrices.items():
            layer = self._pretrained.get_submodule(name)
            layer.register_buffer("adapter_down_RI", down_RI.to(device, dtype), persistent=False)
            layer.register_buffer("adapter_up_OR", up_OR.to(device, dtype), persistent=False)
            self._hooks[layer] = layer.register_forward_hook(_with_adapter)


def _with_adapter(layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    narrow = F.linear(inputs[0].to(layer.adapter_down_RI.dtype), layer.adapter_down_RI)
    return outputs + F.linear(narrow, layer.adapter_up_OR)


def has_an_adapter(layer: Any) -> bool:
    """For code that multiplies by a layer's weight without calling the layer, and must add the adapter."""
    return "adapter_down_RI" in layer._buffers  # a hasattr that fails is slow
