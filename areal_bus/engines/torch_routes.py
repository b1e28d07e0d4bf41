"""Recording the experts that the torch engine chooses as it decodes."""

import numpy as np
import torch
from torch import Tensor

from areal_bus.engines.decoders import Decoder, SoloDecoder
from areal_bus.engines.routing import add_routing
from areal_bus.engines.sampling import Generation
from areal_bus.models.routers import Routers
from areal_bus.models.routes import route_dtype


class RouteRecorder:
    """A route is noted when its token is sampled. A cache that is computed again later does not change it."""

    def __init__(self, routers: Routers, keeps_routes: bool) -> None:
        self._routers, self._keeps_routes = routers, keeps_routes
        self._dtype = route_dtype(routers.experts)

    def next_logits(self, decoder: Decoder) -> Tensor:
        if not any(generation.sampling.records_routing for generation in decoder.generations):
            return decoder.next_logits()
        self._routers.start()
        logits_BV = decoder.next_logits()
        # One decoder makes a pass for each answer. The other's last pass has a token of each.
        is_solo, count = isinstance(decoder, SoloDecoder), len(decoder.generations)
        passes = [self._routers.choices_TLK(number) for number in (range(count) if is_solo else [-1])]
        self._routers.stop()
        if rows := [chosen[-1:] if is_solo else chosen for chosen in passes if chosen is not None]:
            routes_BLK = torch.cat(rows).cpu().numpy().astype(self._dtype)
            for generation, route_LK in zip(decoder.generations, routes_BLK, strict=True):
                if generation.sampling.records_routing and generation.completion.ids:
                    generation.routes += route_LK.tobytes()
        return logits_BV

    def finish(self, generation: Generation) -> None:
        if generation.routes:
            shape = len(generation.completion.ids) - 1, self._routers.layers, -1
            routes_NLK = np.frombuffer(generation.routes, self._dtype).reshape(shape)
            add_routing(generation.completion, routes_NLK, self._routers.experts, self._keeps_routes)
