"""Linear layers on a CPU, through oneDNN where that is faster than torch's own choice of MKL."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areal_bus.models import self_check

SMALLEST_WEIGHT = 1 << 16  # values; below that, calling oneDNN costs more than it saves
FEW_ROWS = 128
VECTOR = 16  # values in a register


def _processor() -> dict[str, Any]:
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return capabilities if torch.backends.mkldnn.is_available() else {}


@cache
def is_faster() -> bool:
    """Whether oneDNN wins every fp32 product. It does on AMD's AVX-512 cores, where MKL is half as fast.

    Decided by the processor and not by timing, so that a replayed step rounds as it did before.
    """
    return is_faster_for_few_rows() and "AMD" in _processor()["cpu_name"]


@cache
def is_faster_for_few_rows() -> bool:
    return bool(_processor().get("avx512_f"))


def take_over_linear_layers(model: nn.Module) -> None:
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _is_eligible(layer.weight)]
    if layers and not _agrees_in_every_precision(layers[0].weight):
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        return
    for layer in layers:
        layer.forward = partial(linear, layer)  # type: ignore[method-assign]


def linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Chooses the kernel at each call, because a trainer moves and casts its weights after loading them."""
    weight_OI, bias_O = layer.weight, layer.bias
    is_plain = inputs.dtype == weight_OI.dtype and not torch.is_autocast_enabled("cpu")
    if not (is_plain and inputs.numel() and _is_eligible(weight_OI)):
        return F.linear(inputs, weight_OI, bias_O)
    inputs_TI = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_inference_mode_enabled() and len(inputs_TI) <= FEW_ROWS:
        outputs_TO = _product_with_few_rows(inputs_TI, weight_OI)
    elif _is_always_faster(weight_OI):
        outputs_TO = (_differentiable_product if torch.is_grad_enabled() else _product)(inputs_TI, weight_OI)
    else:
        return F.linear(inputs, weight_OI, bias_O)
    return (outputs_TO if bias_O is None else outputs_TO + bias_O).reshape(*inputs.shape[:-1], -1)


def product(left_MK: Tensor, right_NK: Tensor) -> Tensor:
    """left @ right.T, on any device, with no gradient."""
    return _product(left_MK, right_NK) if _is_always_faster(right_NK) else left_MK @ right_NK.T


def product_with_columns(weight_OI: Tensor, inputs_IT: Tensor) -> Tensor:
    return _product(weight_OI, inputs_IT.T) if _is_eligible(weight_OI) else weight_OI @ inputs_IT


def add_product(total_MN: Tensor, left_MK: Tensor, right_NK: Tensor) -> None:
    if _is_always_faster(total_MN):
        total_MN += _product(left_MK, right_NK)
    else:
        total_MN.addmm_(left_MK, right_NK.T)


def _is_eligible(weight: Tensor) -> bool:
    is_large = weight.is_cpu and weight.numel() >= SMALLEST_WEIGHT
    return is_large and bool(torch.backends.mkldnn.enabled) and (is_faster_for_few_rows() or is_faster())


def _is_always_faster(weight: Tensor) -> bool:
    return _is_eligible(weight) and weight.dtype == torch.float32 and is_faster()


def _agrees_in_every_precision(weight: Tensor) -> bool:
    """A sharded trainer casts bf16 weights to fp32 after it has loaded them, so those are checked in both."""
    dtypes = [torch.float32, torch.bfloat16] if weight.dtype == torch.bfloat16 else [torch.float32]
    return all(_agrees(weight.shape, dtype) for dtype in dtypes)


@torch.enable_grad()
def _agrees(shape: torch.Size, dtype: torch.dtype) -> bool:
    inputs = self_check.random_tensors([(19, shape[1]), shape], torch.device("cpu"), dtype)
    plain = self_check.with_gradients(F.linear(*inputs), inputs)

    def fast() -> self_check.Results:
        few_rows = _product_with_few_rows(*(tensor.detach() for tensor in inputs))
        return [few_rows, *self_check.with_gradients(_differentiable_product(*inputs), inputs)]

    return self_check.agrees("oneDNN", fast, [plain[0], *plain], self_check.tolerance(dtype))


def _product(left_MK: Tensor, right_NK: Tensor) -> Tensor:
    product_MN: Tensor = torch.ops.mkldnn._linear_pointwise(left_MK, right_NK, None, "none", [], "")
    return product_MN


def _product_with_few_rows(inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """oneDNN rearranges its right operand at each call, so the larger one, the weight, goes on the left."""
    rows = len(inputs_TI)
    if padding := -rows % VECTOR:
        inputs_TI = F.pad(inputs_TI, (0, 0, 0, padding))
    return _product(weight_OI, inputs_TI).T[:rows].contiguous()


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


_differentiable_product: Callable[..., Tensor] = _Product.apply
