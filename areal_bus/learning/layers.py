"""How the trainer runs each transformer layer: recomputed in the backward pass or not, compiled or not."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from areal_bus.models import flash, self_check

Forward = Callable[..., Any]
# Layers of one kind share their code: one version with gradients, one without, and a few for special sizes.
_MOST_COMPILED_VERSIONS = 64


def recompute_in_backward(layers: Sequence[nn.Module]) -> None:
    # transformers' own switch works only in training mode, which would turn dropout on.
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


class CompiledLayers:
    """Each layer is compiled, and compared with its plain self on the inputs and weights that it is given."""

    def __init__(self, layers: Sequence[nn.Module], recomputes: bool, dtype: torch.dtype) -> None:
        torch._dynamo.config.recompile_limit = _MOST_COMPILED_VERSIONS
        torch._dynamo.config.skip_fsdp_guards = (
            False  # or a layer could run the code of one with another window
        )
        self._layers, self._agree = layers, bool(layers)
        self._run = torch.compile(_recomputed if recomputes else _direct, dynamic=True, fullgraph=True)
        self._limit = self_check.tolerance(dtype, whole_layers=True)

    def use_if_right(self, forward_pass: Callable[[], object]) -> bool:
        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._compare, with_kwargs=True))
            forward_pass()
        for layer in self._layers if self._agree else ():
            layer.forward = partial(self._run, layer)
        return self._agree

    def _compare(self, layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._agree:
            trial = partial(_trial, layer, arguments, options)
            fast = partial(trial, self._run)
            self._agree = self_check.agrees("compiled layers", fast, trial(_direct), self._limit)


def _direct(layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _recomputed(layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    forward = partial(_direct, layer, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=_keeping_attention)


# Its output is one vector a token, and on long answers it costs as much as all of a layer's products.
_keeping_attention = partial(create_selective_checkpoint_contexts, [flash.OPERATOR])


def _trial(
    layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], run: Forward
) -> self_check.Results:
    def output(hidden: Tensor) -> Tensor:
        result = run(layer, hidden, *arguments[1:], **options)
        first: Tensor = result[0] if isinstance(result, tuple) else result
        return first

    with torch.no_grad():
        without_gradients = output(arguments[0])
    if not (weights := [each for each in layer.parameters() if each.requires_grad]):
        return [without_gradients]
    with torch.enable_grad():
        hidden = arguments[0].detach().requires_grad_()
        found, to_hidden, *to_weights = self_check.with_gradients(output(hidden), [hidden, *weights])
    # Joined, because some weights have a gradient of nearly nothing, which is all rounding.
    return [without_gradients, found, to_hidden, torch.cat([each.flatten() for each in to_weights])]
