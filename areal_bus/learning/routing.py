"""Replaying the generator's routes in the trainer, and a step's figures on the routers."""

from functools import cache

import numpy as np
import structlog
import torch
from torch import Tensor

from areal_bus.errors import UserError
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.tokens import Tokens
from areal_bus.models.causal import CausalModel
from areal_bus.models.pack import Pack, Tree
from areal_bus.models.routers import OWN_CHOICE, Routers
from areal_bus.models.routes import ONE_LAYER, fingerprints, route_dtype
from areal_bus.records import ROUTING

log = structlog.get_logger()


def allow_replay(model: CausalModel) -> None:
    """Call it before sharding. It raises if the model's routers cannot be overruled."""
    pack = Pack([Tree((), [model.ordinary_ids(3)])], model.device)
    model.routers.allow_replay(lambda: model.hidden_as_sampled(pack, pack))


def replayed_routes(tokens: Tokens, routers: Routers) -> Tensor:
    """For each token of the row, each layer's experts. Prompts and tools' results have `OWN_CHOICE`."""
    shape = routers.layers, routers.chosen
    routes_TLK = np.full((len(tokens.pack.ids_T), *shape), OWN_CHOICE, np.int16)
    paths = [(trained.answer, path) for trained in tokens.answers for path in trained.paths()]
    for (answer, path), places in zip(paths, tokens.pack.paths, strict=True):
        if path.routed:
            stored = np.frombuffer(answer.raw_routes, route_dtype(routers.experts))
            if stored.size != answer.routed_tokens * shape[0] * shape[1] or stored.max() >= routers.experts:
                raise UserError(
                    "the generator's routes do not fit the model's layers and experts as the trainer has "
                    "them. Set experts.replay_routing=false."
                )
            routes_TLK[places[path.routed.places]] = stored.reshape(-1, *shape)[path.routed.rows]
        elif not (tokens.is_dummy or answer.raw_routes) and path.scored.stop - path.scored.start > 1:
            _warn_of_an_answer_without_routes()
    return torch.from_numpy(routes_TLK).to(tokens.device)


@cache
def _warn_of_an_answer_without_routes() -> None:
    log.warning("answers that were sampled before experts.replay_routing was set are routed by the trainer")


class RoutingFigures:
    """Totals over the passes that predict sampled tokens, so each counts once however it was packed."""

    def __init__(self, routers: Routers, device: torch.device) -> None:
        self._routers = routers
        self._load_LE = torch.zeros(routers.layers, routers.experts, dtype=torch.int64, device=device)
        self._compared = torch.zeros(3, dtype=torch.int64, device=device)  # all, rerouted, and in one layer

    def add(self, tokens: Tokens) -> None:
        """Call it after the micro-batch's forward pass, and before any other."""
        if (choices_TLK := self._routers.choices_TLK()) is None:
            return
        choices_NLK = choices_TLK[tokens.predictors_N].long()
        by_layer = choices_NLK.transpose(0, 1).flatten(1)
        self._load_LE.scatter_add_(1, by_layer, torch.ones_like(by_layer))
        sampled_N = tokens.array_or_zeros_N(ROUTING).long()
        found_N = fingerprints(
            tokens.ids_N,
            choices_NLK,
            self._routers.experts,
            lambda array: torch.from_numpy(array).to(tokens.device),
        )
        differences = found_N != sampled_N, found_N % ONE_LAYER != sampled_N % ONE_LAYER
        self._compared += (torch.stack([sampled_N > 0, *differences]) & (sampled_N > 0)).sum(1)

    def report(self, ranks: Ranks) -> dict[str, float]:
        """A figure that covers no token is NaN."""
        totals = torch.tensor(ranks.sum([*self._compared.tolist(), *self._load_LE.flatten().tolist()]))
        (compared, rerouted, in_one_layer), load_LE = totals[:3], totals[3:].view(self._load_LE.shape)
        figures = {
            "expert_load_max": (load_LE.amax(1) / load_LE.mean(1)).mean(),
            "expert_unused_share": (load_LE == 0).float().mean().where(load_LE.any(), torch.nan),
            "rerouted_token_share": rerouted / compared,
            "rerouted_layer_share": in_one_layer / compared,
        }
        return {name: value.item() for name, value in figures.items()}
