"""Layers that keep less for the backward pass, and make fewer passes over memory, for a trainer on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areal_bus.learning.gradients import multiplying_dtype, weight_gradient, with_added_gradients
from areal_bus.models import onednn, self_check
from areal_bus.models.llama_layout import has_llama_layout

Forward = Callable[[Any, Tensor], Tensor]


@torch.enable_grad()
def use_lean_layers(pretrained: Any, dtype: torch.dtype) -> bool:
    """Install them in an unsharded model, if it has Llama's layout and they pass the self-check."""
    if not has_llama_layout(pretrained):
        return False
    body = pretrained.get_decoder()
    by_layer: list[list[tuple[nn.Module, Forward]]] = [
        [
            (layer.input_layernorm, _norm),
            (layer.post_attention_layernorm, _norm),
            (layer.mlp, _gated_mlp),
            *((linear, _linear) for linear in layer.self_attn.children() if isinstance(linear, nn.Linear)),
        ]
        for layer in body.layers
    ]
    (inputs_TE,) = self_check.random_tensors([(19, body.config.hidden_size)], body.device, torch.float32)

    def trial(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> self_check.Results:
        width = getattr(module, "in_features", inputs_TE.shape[1])
        inputs = inputs_TE[:, torch.arange(width) % inputs_TE.shape[1]]
        with torch.autocast("cpu", dtype, dtype != torch.float32, cache_enabled=False):
            outputs = forward(inputs)
        return with_added_gradients(outputs, inputs, list(module.parameters()))

    def fast() -> self_check.Results:
        return [result for module, lean in by_layer[0] for result in trial(module, partial(lean, module))]

    expected = [result for module, _ in by_layer[0] for result in trial(module, module)]
    if not self_check.agrees("lean layers", fast, expected, self_check.tolerance(dtype)):
        return False
    for replacements in by_layer:
        for module, lean in replacements:
            module.forward = partial(lean, module)
    body.embed_tokens.forward = partial(_embedding, body.embed_tokens)
    return True


def _norm(norm: Any, inputs: Tensor) -> Tensor:
    return _apply(_RmsNorm, inputs, norm.weight, norm.variance_epsilon)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    dtype = multiplying_dtype(layer.weight)
    outputs = _apply(_Linear, inputs.to(dtype), layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    weights = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
    return _apply(_GatedMlp, inputs.to(multiplying_dtype(weights[0])), *weights)


def _apply(function: Any, inputs: Tensor, *others: Tensor | float) -> Tensor:
    """The functions below take a row for each token."""
    outputs: Tensor = function.apply(inputs.flatten(0, -2), *others).unflatten(0, inputs.shape[:-1])
    return outputs


def _embedding(table: nn.Embedding, ids: Tensor) -> Tensor:
    """A sparse gradient is added to the few rows that it touches, if there is a dense one to add it to."""
    return F.embedding(ids, table.weight, table.padding_idx, sparse=table.weight.grad is not None)


def _product(inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
    return onednn.product(inputs_TI, weight_OI.to(inputs_TI.dtype))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs_TE: Tensor, weight_E: Tensor, epsilon: float) -> Tensor:
        squares_T1 = torch.linalg.vector_norm(inputs_TE, dim=1, keepdim=True).square_()
        scale_T1 = squares_T1.div_(len(weight_E)).add_(epsilon).rsqrt_()
        context.save_for_backward(inputs_TE, weight_E, scale_T1)
        outputs_TE: Tensor = (inputs_TE * scale_T1).mul_(weight_E)
        return outputs_TE

    @staticmethod
    def backward(context: Any, gradient_TE: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs_TE, weight_E, scale_T1 = context.saved_tensors
        products_TE = gradient_TE * inputs_TE
        along_T1 = (products_TE @ weight_E)[:, None] * scale_T1.square() / len(weight_E)
        to_inputs_TE = (gradient_TE * weight_E).addcmul_(inputs_TE, along_T1, value=-1).mul_(scale_T1)
        return to_inputs_TE, scale_T1[:, 0] @ products_TE, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
        context.save_for_backward(inputs_TI, weight_OI)
        return _product(inputs_TI, weight_OI)

    @staticmethod
    def backward(context: Any, gradient_TO: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs_TI, weight_OI = context.saved_tensors
        gradient_TO = gradient_TO.contiguous()
        return _product(gradient_TO, weight_OI.T), weight_gradient(weight_OI, gradient_TO, inputs_TI)


class _GatedMlp(torch.autograd.Function):
    """down(silu(gate(x)) * up(x)), which keeps two of its four wide tensors. F counts their features."""

    @staticmethod
    def forward(context: Any, inputs_TE: Tensor, gate_FE: Tensor, up_FE: Tensor, down_EF: Tensor) -> Tensor:
        gates_TF, ups_TF = _product(inputs_TE, gate_FE), _product(inputs_TE, up_FE)
        context.save_for_backward(inputs_TE, gate_FE, up_FE, down_EF, gates_TF, ups_TF)
        return _product(F.silu(gates_TF).mul_(ups_TF), down_EF)

    @staticmethod
    def backward(context: Any, gradient_TE: Tensor) -> tuple[Tensor | None, ...]:
        inputs_TE, gate_FE, up_FE, down_EF, gates_TF, ups_TF = context.saved_tensors
        gradient_TE, activated_TF = gradient_TE.contiguous(), F.silu(gates_TF)
        to_down_EF = weight_gradient(down_EF, gradient_TE, activated_TF * ups_TF)
        to_product_TF = _product(gradient_TE, down_EF.T)
        to_ups_TF = activated_TF.mul_(to_product_TF)
        to_gates_TF = torch.ops.aten.silu_backward(to_product_TF.mul_(ups_TF), gates_TF)
        return (
            _product(to_gates_TF, gate_FE.T).add_(_product(to_ups_TF, up_FE.T)),
            weight_gradient(gate_FE, to_gates_TF, inputs_TE),
            weight_gradient(up_FE, to_ups_TF, inputs_TE),
            to_down_EF,
        )
