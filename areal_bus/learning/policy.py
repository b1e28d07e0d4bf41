"""What the model says about a micro-batch's sampled tokens."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from areal_bus.learning.tokens import Tokens
from areal_bus.models.causal import CausalModel


class Outputs(NamedTuple):
    logprobs_N: Tensor
    entropies_N: Tensor | None
    values_N: Tensor | None


class Policy(nn.Module):
    def __init__(
        self,
        model: CausalModel,
        temperature: float,
        chunk_tokens: int,
        entropies: bool = False,
        values: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self._temperature = temperature
        self._chunk_tokens = chunk_tokens
        self._entropies = entropies
        width = model.pretrained.get_output_embeddings().weight.shape[1]
        # Weights and then a bias, in one vector, because FSDP shards poorly what has a single row.
        self.value_head = nn.Parameter(torch.zeros(width + 1, device=model.device)) if values else None

    def layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def trained(self) -> dict[str, nn.Parameter]:
        """By the names that checkpoints use."""
        prefix = "model.pretrained."
        return {
            name.removeprefix(prefix): each for name, each in self.named_parameters() if each.requires_grad
        }

    def checkpoint_activations(self) -> None:
        # transformers' own switch works only in training mode, which would turn dropout on.
        for layer in self.layers():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, tokens: Tokens) -> Outputs:
        pack = tokens.pack
        hidden_NE = self.model.hidden(pack.ids_T, pack.positions_T, pack).index_select(0, tokens.predictors_N)
        chunks = list(
            zip(hidden_NE.split(self._chunk_tokens), tokens.ids_N.split(self._chunk_tokens), strict=True)
        )
        # Each chunk's logits are made again in the backward pass, but for the last, which is needed first.
        recomputed = [checkpoint(self._read_logits, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        columns = torch.cat([*recomputed, self._read_logits(*chunks[-1])], dim=1)
        values_N = None
        if (head := self.value_head) is not None:
            values_N = (hidden_NE.float() * head[:-1]).sum(-1) + head[-1]
        # Not views, because a write to one would drop the hook that FSDP hangs on it.
        return Outputs(columns[0].clone(), columns[1].clone() if self._entropies else None, values_N)

    def _read_logits(self, hidden_CE: Tensor, ids_C: Tensor) -> Tensor:
        logits_CV = self.model.logits(hidden_CE)
        if self._temperature != 1:
            logits_CV = logits_CV / self._temperature
        logprobs_CV = logits_CV.log_softmax(-1)
        rows = [logprobs_CV.gather(-1, ids_C[:, None])[:, 0]]
        if self._entropies:
            rows.append(-(logprobs_CV.exp() * logprobs_CV).sum(-1))
        return torch.stack(rows)
