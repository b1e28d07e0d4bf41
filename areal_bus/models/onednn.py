"""fp32 linear layers through oneDNN, on AMD's AVX-512 cores. torch would use MKL, at half the speed there."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST_WEIGHT = 1 << 16  # values; below that, calling oneDNN costs more than it saves


@cache
def is_faster() -> bool:
    """Decided by the processor and not by timing, so that a replayed step rounds as it did before."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(torch.backends.mkldnn.is_available() and cpu.get("avx512_f") and "AMD" in cpu["cpu_name"])


def take_over_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and _suits(layer.weight):
            layer.forward = partial(linear, layer)  # type: ignore[method-assign]


def linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Asks again at each call, because a trainer moves and casts its weights after it has loaded them."""
    weight_OI, bias_O = layer.weight, layer.bias
    is_plain = inputs.dtype == weight_OI.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_plain and inputs.numel() and _suits(weight_OI)):
        return F.linear(inputs, weight_OI, bias_O)
    multiply = _Product.apply if torch.is_grad_enabled() else _product
    outputs_TO: Tensor = multiply(inputs.reshape(-1, inputs.shape[-1]), weight_OI)
    return (outputs_TO if bias_O is None else outputs_TO + bias_O).reshape(*inputs.shape[:-1], -1)


def _suits(weight: Tensor) -> bool:
    is_large = weight.numel() >= SMALLEST_WEIGHT
    return is_large and weight.is_cpu and bool(torch.backends.mkldnn.enabled) and is_faster()


def _product(left_MK: Tensor, right_NK: Tensor) -> Tensor:
    product_MN: Tensor = torch.ops.mkldnn._linear_pointwise(left_MK, right_NK, None, "none", [], "")
    return product_MN


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
        # Inputs serve only the weight's gradient, so a frozen layer does not hold them.
        context.save_for_backward(inputs_TI if weight_OI.requires_grad else None, weight_OI)
        return _product(inputs_TI, weight_OI)

    @staticmethod
    def backward(context: Any, gradient_TO: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs_TI, weight_OI = context.saved_tensors
        return (
            _product(gradient_TO, weight_OI.T) if context.needs_input_grad[0] else None,
            _product(gradient_TO.T, inputs_TI.contiguous().T) if context.needs_input_grad[1] else None,
        )
