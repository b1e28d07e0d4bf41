"""A Llama-like model's layers in few operations, for generating on a CPU.

Activations have a column for each token. That puts every weight on the left of its product, where oneDNN
reads it as it lies, and leaves gates, ups and heads each in one piece of memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areal_bus.models import onednn
from areal_bus.models.attention import AttentionLayout
from areal_bus.models.causal import CausalModel


class FusedLlama:
    """It shares the model's weights, so a swap that loads them in place reaches it too."""

    def __init__(self, model: CausalModel) -> None:
        self._body = model.pretrained.model
        for weight in model.pretrained.parameters():
            weight.data = weight.data.clone()  # or the whole mapped file would stay in memory beside them
        options = _AttentionOptions()
        with torch.no_grad():
            model.hidden(torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long), options)
        self._layers = [_Layer(*pair) for pair in zip(self._body.layers, options.by_layer, strict=True)]

    def hidden(self, ids_T: Tensor, positions_T: Tensor, layout: AttentionLayout) -> Tensor:
        """As `CausalModel.hidden`."""
        tokens, embedded_TE = len(ids_T), self._body.embed_tokens(ids_T)
        padding = -tokens % onednn.VECTOR
        stream_ET = F.pad(embedded_TE.T.float(), (0, padding)).contiguous()
        cos_1TD, sin_1TD = self._body.rotary_emb(stream_ET, F.pad(positions_T, (0, padding))[None])
        cos_2DT, sin_2DT = (each[0].T.contiguous().unflatten(0, (2, -1)) for each in (cos_1TD, sin_1TD))
        sin_2DT[0].neg_()
        for layer in self._layers:
            layer.add_attention(stream_ET, cos_2DT, sin_2DT, layout, tokens)
            layer.add_mlp(stream_ET)
        return _normalised(stream_ET, self._body.norm).T[:tokens].to(embedded_TE.dtype).contiguous()


class _Layer:
    def __init__(self, layer: Any, attention_options: tuple[float | None, int | None]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention_options, self._head_size = attention_options, attention.head_dim
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._heads = [each.out_features // self._head_size for each in (attention.q_proj, attention.k_proj)]
        self._qkv = _Joined([attention.q_proj, attention.k_proj, attention.v_proj])
        self._gate_up = _Joined([mlp.gate_proj, mlp.up_proj])
        self._output, self._down = _Joined([attention.o_proj]), _Joined([mlp.down_proj])

    def add_attention(
        self, stream_ET: Tensor, cos_2DT: Tensor, sin_2DT: Tensor, layout: AttentionLayout, tokens: int
    ) -> None:
        """Columns past `tokens` are padding. H counts the heads of queries, keys and values together."""
        heads_HDT = self._qkv(_normalised(stream_ET, self._norms[0])).unflatten(0, (-1, self._head_size))
        positioned_HDT = heads_HDT[: sum(self._heads)]
        for part_HDT, norm in zip(positioned_HDT.split(self._heads), self._head_norms, strict=False):
            part_HDT.copy_(_normalised(part_HDT.float(), norm))
        halves_H2DT = positioned_HDT.unflatten(1, (2, -1))
        exact_H2DT = halves_H2DT.float()
        halves_H2DT.copy_(exact_H2DT.flip(1).mul_(sin_2DT).addcmul_(exact_H2DT, cos_2DT))
        heads_THD = heads_HDT.flatten(0, 1).T.contiguous()[:tokens].unflatten(1, (-1, self._head_size))
        query, key, value = heads_THD.split([*self._heads, self._heads[1]], 1)
        attended_TI = layout.attend(query, key, value, *self._attention_options).flatten(1)
        stream_ET += self._output(F.pad(attended_TI, (0, 0, 0, stream_ET.shape[1] - tokens)).T)

    def add_mlp(self, stream_ET: Tensor) -> None:
        gates_FT, ups_FT = self._gate_up(_normalised(stream_ET, self._norms[1])).chunk(2)
        stream_ET += self._down(F.silu(gates_FT, inplace=True).mul_(ups_FT))


class _Joined:
    """Linear layers that read one input, as one product. Their own weights become views of its weight."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._weight_OI = _join([layer.weight for layer in layers])
        self._bias_O1 = None if layers[0].bias is None else _join([layer.bias for layer in layers])[:, None]

    def __call__(self, inputs_IT: Tensor) -> Tensor:
        outputs_OT = onednn.product_with_columns(self._weight_OI, inputs_IT.to(self._weight_OI.dtype))
        return outputs_OT if self._bias_O1 is None else outputs_OT.add_(self._bias_O1)


class _AttentionOptions:
    """A `AttentionLayout` that notes each layer's scale and window, as the model's own code passes them."""

    def __init__(self) -> None:
        self.by_layer: list[tuple[float | None, int | None]] = []

    def attend(
        self, query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self.by_layer.append((scale, window))
        return query_THD


def _join(weights: Sequence[Tensor]) -> Tensor:
    joined = torch.cat([weight.data for weight in weights])
    for weight, view in zip(weights, joined.split([len(weight) for weight in weights]), strict=True):
        weight.data = view
    return joined


def _normalised(inputs_ET: Tensor, norm: Any) -> Tensor:
    scale_1T = inputs_ET.square().mean(-2, keepdim=True).add_(norm.variance_epsilon).rsqrt_()
    return (inputs_ET * scale_1T).mul_(norm.weight[:, None].float())
