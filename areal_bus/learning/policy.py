"""The logprobs of a micro-batch's sampled tokens."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from areal_bus.learning.advantages import Sample
from areal_bus.learning.packing import MicroBatch
from areal_bus.models.causal import CausalModel
from areal_bus.models.pack import Pack, Tree
from areal_bus.records import NOT_SAMPLED, Answer

# A rank with nothing to do must still take part in each pass. With no advantage, this adds no gradient.
_FILLER = [[Sample(0, np.zeros(1, np.int32), Answer.of([0], [0.0], [0], 0.0), 0.0)]]


class Tokens:
    """A micro-batch as tensors. N counts the tokens that the model sampled."""

    def __init__(self, micro_batch: MicroBatch, device: torch.device) -> None:
        self.is_filler = not micro_batch
        micro_batch = micro_batch or _FILLER
        trees = [
            Tree(unit[0].prompt_ids, [sample.answer.ids[:-1] for sample in unit]) for unit in micro_batch
        ]
        self.pack = Pack(trees, device)
        samples = [sample for unit in micro_batch for sample in unit]
        # Read off the versions, never off the ids: a stop or padding id is a token like any other.
        sampled = np.concatenate([sample.answer.versions for sample in samples]) != NOT_SAMPLED
        predictors = [
            path[each.prompt_ids.size - 1 :] for path, each in zip(self.pack.paths, samples, strict=True)
        ]
        self.predictors_N, self.ids_N, self.behaviour_N, self.advantages_N = (
            torch.from_numpy(np.concatenate(parts)[sampled]).to(device)
            for parts in (
                predictors,
                [sample.answer.ids.astype(np.int64) for sample in samples],
                [sample.answer.logprobs for sample in samples],
                [np.full(sample.answer.ids.size, sample.advantage, np.float32) for sample in samples],
            )
        )


class Policy(nn.Module):
    def __init__(self, model: CausalModel, temperature: float, chunk_tokens: int) -> None:
        super().__init__()
        self.model = model
        self._temperature = temperature
        self._chunk_tokens = chunk_tokens

    def layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def checkpoint_activations(self) -> None:
        # transformers' own switch works only in training mode, which would turn dropout on.
        for layer in self.layers():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, tokens: Tokens) -> Tensor:
        pack = tokens.pack
        hidden_NE = self.model.hidden(pack.ids_T, pack.positions_T, pack).index_select(0, tokens.predictors_N)
        chunks = list(
            zip(hidden_NE.split(self._chunk_tokens), tokens.ids_N.split(self._chunk_tokens), strict=True)
        )
        # Each chunk's logits are made again in the backward pass, but for the last, which is needed first.
        recomputed = [checkpoint(self._logprobs, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.cat([*recomputed, self._logprobs(*chunks[-1])])

    def _logprobs(self, hidden_CE: Tensor, ids_C: Tensor) -> Tensor:
        logits_CV = self.model.logits(hidden_CE)
        if self._temperature != 1:
            logits_CV = logits_CV / self._temperature
        return logits_CV.log_softmax(-1).gather(-1, ids_C[:, None])[:, 0]
