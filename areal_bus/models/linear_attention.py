"""Linear attention that the caller lays out, for any model whose layers are transformers' gated delta net.

Those layers mix tokens in two functions of their model's file, and pass their keywords on to both. So each
function is wrapped: a call with our keyword goes to a `Recurrence`, and any other call goes where it did.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from areal_bus.models.delta_rule import Convolution, DeltaInputs
from areal_bus.models.linear_kernels import LayerShape, choose_kernels
from areal_bus.models.optional_kernels import Function, model_files, use_references_on_the_cpu
from areal_bus.models.recurrence import Kernels, Recurrence

LAYER_TYPE = "linear_attention"
_CONVOLUTION, _DELTA_RULE, _KEYWORD = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "areal_linear"


class LinearAttention:
    """A model's gated delta nets. `count` is 0 if it has none, as with Mamba's layers of the same type."""

    def __init__(self, pretrained: Any) -> None:
        use_references_on_the_cpu(pretrained)
        files = [file for file in model_files(pretrained) if {_CONVOLUTION, _DELTA_RULE} <= vars(file).keys()]
        for file in files:
            for name, laid_out in ((_CONVOLUTION, _Pass.convolve), (_DELTA_RULE, _Pass.scan)):
                if getattr(function := getattr(file, name), "func", None) is not _dispatch:
                    setattr(file, name, partial(_dispatch, function, laid_out))
        layer_types = getattr(pretrained.config.get_text_config(), "layer_types", None) or ()
        self.count: int = layer_types.count(LAYER_TYPE) if files else 0
        self.shapes: list[LayerShape] = []  # of the layers that the latest pass went through
        self.kernels, self.kernel_names = Kernels(), list[str]()

    def options(self, layout: Any) -> dict[str, Any]:
        """The keywords for one pass. The layout's `recurrence` says which token follows which."""
        if not self.count:
            return {}
        self.shapes = []
        return {_KEYWORD: _Pass(layout.recurrence, self.kernels, self.shapes)}

    @property
    def is_laid_out(self) -> bool:
        """Whether the latest pass reached every layer. In bf16, a missed one could pass for rounding."""
        return len(self.shapes) == self.count

    def try_fast_kernels(self, device: torch.device, dtype: torch.dtype) -> None:
        if self.count:
            shapes = list(dict.fromkeys(self.shapes))
            self.kernels, self.kernel_names = choose_kernels(shapes, device, dtype)


def has_linear_attention(layer: nn.Module) -> bool:
    """Whether a decoder layer holds a short convolution, which only recurrent layers do."""
    return any(isinstance(part, nn.Conv1d) for part in layer.modules())


class _Pass:
    """Its methods take the arguments of the functions that they replace."""

    def __init__(self, recurrence: Recurrence, kernels: Kernels, shapes: list[LayerShape]) -> None:
        self._recurrence, self._kernels, self._shapes = recurrence, kernels, shapes
        self._filter: tuple[int, int, bool, str | None] | None = None  # of the layer that is running

    def convolve(
        self,
        inputs_1CT: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **_: Any,
    ) -> Tensor:
        self._filter = (weight.shape[0], weight.shape[1], bias is not None, activation)
        dtype = inputs_1CT.dtype  # under autocast, the weights are still in fp32
        convolution = Convolution(weight.to(dtype), None if bias is None else bias.to(dtype), activation)
        return self._recurrence.convolve(inputs_1CT.squeeze(0).T, convolution, self._kernels).T[None]

    def scan(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        if not self._filter or not options.get("use_qk_l2norm_in_kernel"):
            raise NotImplementedError(
                "this model's delta rule has no convolution, or does not normalise keys"
            )
        inputs = DeltaInputs(*(tensor.squeeze(0) for tensor in (query, key, value, g, beta)))
        self._shapes.append(LayerShape(*self._filter, inputs.state_shape))
        self._filter = None
        return self._recurrence.scan(inputs, self._kernels)[None], None


def _dispatch(own: Function, laid_out: Function, /, *arguments: Any, **options: Any) -> Any:
    if _KEYWORD in options:
        return laid_out(options.pop(_KEYWORD), *arguments, **options)
    return own(*arguments, **options)
