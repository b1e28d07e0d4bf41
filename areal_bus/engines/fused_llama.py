"""A Llama-like model's layers in few operations, for generating on a CPU.

Activations have a column for each token. That puts every weight on the left of its product, where oneDNN
reads it without rearranging it, and keeps the gates, the ups and each head contiguous in memory.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areal_bus.engines.adapters import has_an_adapter
from areal_bus.models import onednn
from areal_bus.models.attention import AttentionLayout, AttentionShape
from areal_bus.models.causal import CausalModel


class FusedLlama:
    """It shares the model's weights, so a swap that loads them in place reaches it too."""

    def __init__(self, model: CausalModel) -> None:
        self._body = model.pretrained.get_decoder()
        self._layers = [_Layer(*pair) for pair in zip(self._body.layers, model.attention_shapes, strict=True)]

    def hidden(self, ids_T: Tensor, positions_T: Tensor, layout: AttentionLayout) -> Tensor:
        """As `CausalModel.hidden`."""
        tokens, embedded_TE = len(ids_T), self._body.embed_tokens(ids_T)
        padding = -tokens % onednn.VECTOR
        residual_ET = F.pad(embedded_TE.T.float(), (0, padding)).contiguous()
        cos_1TD, sin_1TD = self._body.rotary_emb(residual_ET, F.pad(positions_T, (0, padding))[None])
        cos_2DT, sin_2DT = (table[0].T.contiguous().unflatten(0, (2, -1)) for table in (cos_1TD, sin_1TD))
        sin_2DT[0].neg_()
        for layer in self._layers:
            layer.add_attention(residual_ET, cos_2DT, sin_2DT, layout, tokens)
            layer.add_mlp(residual_ET)
        return _normalised(residual_ET, self._body.norm).T[:tokens].to(embedded_TE.dtype).contiguous()


class _Layer:
    def __init__(self, layer: Any, shape: AttentionShape) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._scale, self._window, self._head_size = shape.scale, shape.window, attention.head_dim
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._heads = [shape.heads, shape.key_heads]
        self._qkv = _FusedLinear([attention.q_proj, attention.k_proj, attention.v_proj])
        self._gate_up = _FusedLinear([mlp.gate_proj, mlp.up_proj])
        self._output, self._down = _FusedLinear([attention.o_proj]), _FusedLinear([mlp.down_proj])

    def add_attention(
        self, residual_ET: Tensor, cos_2DT: Tensor, sin_2DT: Tensor, layout: AttentionLayout, tokens: int
    ) -> None:
        """Columns past `tokens` are padding. H counts the heads of queries, keys and values together."""
        heads_HDT = self._qkv(_normalised(residual_ET, self._norms[0])).unflatten(0, (-1, self._head_size))
        rotated_HDT = heads_HDT[: sum(self._heads)]
        for part_HDT, norm in zip(rotated_HDT.split(self._heads), self._head_norms, strict=False):
            part_HDT.copy_(_normalised(part_HDT.float(), norm))
        halves_H2DT = rotated_HDT.unflatten(1, (2, -1))
        exact_H2DT = halves_H2DT.float()
        halves_H2DT.copy_(exact_H2DT.flip(1).mul_(sin_2DT).addcmul_(exact_H2DT, cos_2DT))
        heads_THD = heads_HDT.flatten(0, 1).T.contiguous()[:tokens].unflatten(1, (-1, self._head_size))
        query, key, value = heads_THD.split([*self._heads, self._heads[1]], 1)
        attended_TI = layout.attend(query, key, value, self._scale, self._window).flatten(1)
        residual_ET += self._output(F.pad(attended_TI, (0, 0, 0, residual_ET.shape[1] - tokens)).T)

    def add_mlp(self, residual_ET: Tensor) -> None:
        gates_FT, ups_FT = self._gate_up(_normalised(residual_ET, self._norms[1])).chunk(2)
        residual_ET += self._down(F.silu(gates_FT, inplace=True).mul_(ups_FT))


class _FusedLinear:
    """Linear layers that read one input, as one product. Their own weights become views of its weight."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._weight_OI = _join([layer.weight for layer in layers])
        ends = accumulate(layer.out_features for layer in layers)
        self._rows: dict[Any, slice] = {
            layer: slice(end - layer.out_features, end) for layer, end in zip(layers, ends, strict=True)
        }
        self._bias_O1 = None if layers[0].bias is None else _join([layer.bias for layer in layers])[:, None]

    def __call__(self, inputs_IT: Tensor) -> Tensor:
        inputs_IT = inputs_IT.to(self._weight_OI.dtype)
        outputs_OT = onednn.product_with_columns(self._weight_OI, inputs_IT)
        for layer, rows in self._rows.items():
            if has_an_adapter(layer):
                outputs_OT[rows].addmm_(layer.adapter_up_OR, layer.adapter_down_RI @ inputs_IT)
        return outputs_OT if self._bias_O1 is None else outputs_OT.add_(self._bias_O1)


def _join(weights: Sequence[Tensor]) -> Tensor:
    joined = torch.cat([weight.data for weight in weights])
    for weight, view in zip(weights, joined.split([len(weight) for weight in weights]), strict=True):
        weight.data = view
    return joined


def _normalised(inputs_ET: Tensor, norm: Any) -> Tensor:
    scale_1T = inputs_ET.square().mean(-2, keepdim=True).add_(norm.variance_epsilon).rsqrt_()
    return (inputs_ET * scale_1T).mul_(norm.weight[:, None].float())
