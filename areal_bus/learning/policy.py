"""The model's logprobs, entropies and values for a micro-batch's sampled tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_layers import GradientCheckpointingLayer

from areal_bus.learning.head import Head
from areal_bus.learning.nucleus import renormalised
from areal_bus.learning.routing import replayed_routes
from areal_bus.learning.tokens import Tokens
from areal_bus.models.causal import CausalModel
from areal_bus.models.towers import towers


class Outputs(NamedTuple):
    logprobs_N: Tensor  # within its nucleus, for a token that top-p sampled
    entropies_N: Tensor | None
    values_N: Tensor | None
    untruncated_N: Tensor | None = None  # if that differs

    @property
    def whole_logprobs_N(self) -> Tensor:
        """Under the whole distribution, as the entropies are."""
        return self.logprobs_N if self.untruncated_N is None else self.untruncated_N


class Policy(nn.Module):
    def __init__(
        self, model: CausalModel, temperature: float, chunk_tokens: int, entropies: bool, values: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.head = Head(model, temperature, chunk_tokens, entropies)
        self._entropies = entropies
        self.ignores_top_p = False
        width = model.pretrained.get_output_embeddings().weight.shape[1]
        # Weights and then a bias, in one vector, because FSDP shards a matrix of one row poorly.
        self.value_head = nn.Parameter(torch.zeros(width + 1, device=model.device)) if values else None

    def layers(self) -> list[nn.Module]:
        """Those that read text, which every pass goes through."""
        in_towers = set(self.tower_layers())
        return [layer for layer in _layers_of(self) if layer not in in_towers]

    def tower_layers(self) -> list[nn.Module]:
        return [layer for tower in towers(self.model.pretrained).values() for layer in _layers_of(tower)]

    def report_progress(self, report: Callable[[], None]) -> None:
        """Call `report` at each layer of each pass. On a CPU, one micro-batch can take many minutes."""

        def after_forward(_module: nn.Module, _inputs: Any, outputs: Any) -> None:
            report()
            output = outputs[0] if isinstance(outputs, tuple) else outputs
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: report())

        for module in (*_layers_of(self), self):
            module.register_forward_hook(after_forward)

    def trained(self) -> dict[str, nn.Parameter]:
        """The trained parameters, by the names that checkpoints use."""
        named = ((name.removeprefix("model.pretrained."), weight) for name, weight in self.named_parameters())
        return {name: weight for name, weight in named if weight.requires_grad}

    def forward(self, tokens: Tokens) -> Outputs:
        vision, routers = self.model.vision, self.model.routers
        routers.start(replayed_routes(tokens, routers) if routers.replays else None)
        with vision.showing(tokens.segments, tokens.pack.visibility):
            hidden_TE = self.model.hidden_as_sampled(tokens.pack)
        if vision.is_trained and isinstance(self, FSDPModule):  # which reduces only the gradients that exist
            hidden_TE = hidden_TE + sum(weight.flatten()[:0].sum() for weight in vision.weights())
        hidden_NE = hidden_TE.index_select(0, tokens.predictors_N)
        sizes_N = None if self.ignores_top_p else tokens.nucleus_sizes_N
        rows = self.head(hidden_NE, tokens.ids_N, sizes_N)
        values_N = None
        if (head := self.value_head) is not None:
            values_N = (hidden_NE.float() * head[:-1]).sum(-1) + head[-1]
        # Not views, because a write to one would drop FSDP's hook on it.
        whole_N, entropies_N = rows[0].clone(), rows[1].clone() if self._entropies else None
        if sizes_N is None:
            return Outputs(whole_N, entropies_N, values_N)
        return Outputs(renormalised(rows[0], rows[-1], sizes_N), entropies_N, values_N, whole_N)


def _layers_of(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, GradientCheckpointingLayer)]
