"""How the trainer runs each transformer layer: recomputed in the backward pass or not, compiled or not."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_settings
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from areal_bus.models import blockwise, flash, self_check

Forward = Callable[..., Any]
_COMPILER_SETTINGS = {
    # Layers of one kind share their code: a version with gradients, one without, and a few for sizes of 1.
    "recompile_limit": 64,
    "skip_fsdp_guards": False,  # or a layer could run the code of one with another window
    "specialize_float": True,  # or epsilons and scales become tensors on the CPU
}
# Attention's output is one vector a token, and on long answers it costs as much as all of a layer's products.
_ATTENTION = [flash.OPERATOR, blockwise.OPERATOR]
_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._grouped_mm.default]


def recompute_in_backward(layers: Sequence[nn.Module]) -> None:
    # transformers' own switch works only in training mode, which would turn dropout on.
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def shares_its_keys(layer: nn.Module) -> bool:
    """Gemma 4 passes keys between layers in a dict, so such a layer is not compiled.

    Compiled code that recomputes cannot write there, and the comparison would miss what a layer reads there.
    """
    flags = ("store_full_length_kv", "is_kv_shared_layer")
    return any(getattr(module, flag, False) for module in layer.modules() for flag in flags)


class CompiledLayers:
    """Compiles each layer, and compares it with the uncompiled layer on its real inputs and weights."""

    def __init__(self, layers: Sequence[nn.Module], recomputes: bool, dtype: torch.dtype) -> None:
        self._layers, self._agree = layers, bool(layers)
        # Elementwise operations are always recomputed: fused into the backward pass, they are nearly free.
        forward = _selective_checkpoint(_ATTENTION if recomputes else _ATTENTION + _PRODUCTS)
        self._compiled = torch.compile(forward, dynamic=True, fullgraph=True)
        self._limit = self_check.tolerance(dtype, whole_layers=True)

    def use_if_right(self, forward_pass: Callable[[], object]) -> bool:
        with ExitStack() as hooks:
            for layer in self._layers:
                _restore_linear_layers(layer)
                hooks.enter_context(layer.register_forward_pre_hook(self._compare, with_kwargs=True))
            forward_pass()
        for layer in self._layers if self._agree else ():
            layer.forward = partial(self._run, layer)
        return self._agree

    def _run(self, layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        # Set at each call, because settings belong to a thread. Without duck shapes, two sizes that are
        # equal in the first pack may differ in the next.
        with (
            torch._dynamo.config.patch(_COMPILER_SETTINGS),
            shape_settings.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return self._compiled(layer, *arguments, **options)

    def _compare(self, layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._agree:
            trial = partial(_trial, layer, arguments, options)
            fast = partial(trial, self._run)
            self._agree = self_check.agrees("compiled layers", fast, trial(_direct), self._limit)


def _direct(layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _selective_checkpoint(operators: list[Any]) -> Forward:
    """A layer's forward pass that keeps only these operators' results, and recomputes the rest."""
    contexts = partial(create_selective_checkpoint_contexts, operators)

    def forward(layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        direct = partial(_direct, layer, **options)
        return checkpoint(direct, *arguments, use_reentrant=False, context_fn=contexts)

    return forward


def _restore_linear_layers(layer: nn.Module) -> None:
    """Undo onednn.py's replacement of each `forward`, or every linear layer would be compiled separately."""
    for module in layer.modules():
        if type(module) is nn.Linear:
            vars(module).pop("forward", None)


def _trial(
    layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], run: Forward
) -> self_check.Results:
    def output(hidden: Tensor) -> Tensor:
        result = run(layer, hidden, *arguments[1:], **options)
        first: Tensor = result[0] if isinstance(result, tuple) else result
        return first

    with torch.no_grad():
        without_gradients = output(arguments[0])
    if not (weights := [weight for weight in layer.parameters() if weight.requires_grad]):
        return [without_gradients]
    with torch.enable_grad():
        hidden = arguments[0].detach().requires_grad_()
        found, to_hidden, *to_weights = self_check.with_gradients(output(hidden), [hidden, *weights])
    # Joined, because some weights have a gradient of nearly nothing, which is all rounding.
    return [without_gradients, found, to_hidden, torch.cat([gradient.flatten() for gradient in to_weights])]
