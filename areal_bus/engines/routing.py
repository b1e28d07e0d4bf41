"""What an engine records of the experts that it chose, and which engines can."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Completion, Engine
from areal_bus.errors import UserError
from areal_bus.models.routes import fingerprints, route_dtype


@runtime_checkable
class RecordsRouting(Protocol):
    """An engine that honours `Sampling.records_routing`."""

    routing_bytes: int  # what that adds to each token. 0 if it has nothing to record.


def bytes_recorded(engine: Engine, config: Config) -> int:
    size = engine.routing_bytes if isinstance(engine, RecordsRouting) else 0
    if config.experts.replay_routing and not size:
        raise UserError(
            "experts.replay_routing: this engine does not say which experts it chose for this model. "
            "Set experts.replay_routing=false."
        )
    return size


def add_routing(completion: Completion, routes_NLK: NDArray[Any], experts: int, keeps_routes: bool) -> None:
    """`routes_NLK` has the route of each token after the first."""
    ids_N = np.array(completion.ids[1:], np.int64)
    completion.routing = [0, *fingerprints(ids_N, routes_NLK, experts).tolist()]
    if keeps_routes:
        completion.routes = routes_NLK.astype(route_dtype(experts)).tobytes()
