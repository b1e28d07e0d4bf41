"""Linear layers that multiply in 8 bits, on a CPU."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from areal_bus.errors import UserError


class Int8Linear:
    """Replaces a layer's forward pass. The layer's own weights stay, for each swap to load into."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        layer.forward = self._forward  # type: ignore[method-assign, assignment]
        self.quantise()

    @torch.no_grad()
    def quantise(self) -> None:
        weight_OI = self._layer.weight.float()
        scale_O = weight_OI.abs().amax(1).clamp(min=1e-12) / 127
        with warnings.catch_warnings(action="ignore"):  # torch has no other fast kernel for AVX2 yet
            quantised_OI = torch.quantize_per_channel(
                weight_OI, scale_O.double(), scale_O.long() * 0, 0, torch.qint8
            )
            self._packed = torch.ops.quantized.linear_prepack(quantised_OI, None)

    def _forward(self, inputs: Tensor) -> Tensor:
        # The kernel has one scale for all tokens, so one token's outlier would erase the others.
        scale = inputs.abs().amax(-1, keepdim=True).clamp(min=1e-12).float()
        outputs: Tensor = torch.ops.quantized.linear_dynamic(inputs / scale, self._packed, True) * scale
        return (outputs if self._layer.bias is None else outputs + self._layer.bias).to(inputs.dtype)


def int8_layers(pretrained: Any) -> list[Int8Linear]:
    """Quantise every linear layer except the output head."""
    head = pretrained.get_output_embeddings()
    layers = [layer for layer in pretrained.modules() if type(layer) is nn.Linear and layer is not head]
    if not layers:
        raise UserError(
            f"generator.int8: {pretrained.config.model_type} models have no layers that it can replace."
        )
    return list(map(Int8Linear, layers))
