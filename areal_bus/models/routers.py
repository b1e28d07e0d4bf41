"""Seeing which experts a model's routers choose, and making them choose others.

Every router ends in a `topk` over the experts' scores, and derives the experts' weights from its result. To
replay a choice, that one call is answered with other experts and their scores. The rest of the router is the
model's own code, so it weighs those experts in its own way, and gets its gradient.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from areal_bus.errors import UserError
from areal_bus.models.towers import outside_towers

OWN_CHOICE = -1  # in place of an expert, for a token that is not replayed


class _Layer:
    def __init__(self) -> None:
        self.seen: list[Tensor] | None = None  # each choice since `Routers.start`
        self.replayed_TK: Tensor | None = None
        _LAYERS[id(self)] = self
        self.key = torch.tensor(id(self))  # as a number, it would make each layer compile separately

    def route(self, own_TK: Tensor, replays: bool) -> Tensor:
        if self.seen is not None:
            self.seen.append(own_TK.to(torch.int16, copy=True))
        if not replays or self.replayed_TK is None:
            return own_TK
        return torch.where(self.replayed_TK == OWN_CHOICE, own_TK, self.replayed_TK)


_LAYERS: WeakValueDictionary[int, _Layer] = WeakValueDictionary()


class Routers:
    """Those of the layers that read text. L counts these layers, and K the experts chosen for a token."""

    def __init__(self, pretrained: Any, experts: Mapping[str, Any]) -> None:
        self._layers: list[_Layer] = []
        self._routers: list[Any] = []
        self.experts = 0  # in a layer
        self.replays = False
        self.chosen = 0  # K, once replay is allowed
        for name in outside_towers(pretrained, experts):
            module, block = experts[name], pretrained.get_submodule(name.rpartition(".")[0])
            module.areal_layer = layer = _Layer()
            self._layers.append(layer)
            self.experts = max(self.experts, module.num_experts)
            _freeze_balancing_biases(block, pretrained._keep_in_fp32_modules_strict or ())
            router: Any = getattr(block, "router", None) or getattr(block, "gate", None)
            kind: Any = type(router)
            if isinstance(router, nn.Module) and kind is not nn.Linear:
                router.__class__ = _watched(kind)
                vars(router).update(areal_layer=layer, areal_experts=module.num_experts, areal_replays=False)
                self._routers.append(router)

    @property
    def layers(self) -> int:
        return len(self._layers)

    def start(self, replayed_TLK: Tensor | None = None) -> None:
        """For the passes that follow, and for the backward passes that run their layers again."""
        for number, layer in enumerate(self._layers):
            layer.seen = []
            layer.replayed_TK = None if replayed_TLK is None else replayed_TLK[:, number]

    def stop(self) -> None:
        for layer in self._layers:
            layer.seen = layer.replayed_TK = None

    @contextmanager
    def without_replay(self) -> Iterator[None]:
        replays, self.replays = self.replays, False
        try:
            yield
        finally:
            self.replays = replays

    def choices_TLK(self, number: int = 0) -> Tensor | None:
        """The routers' own choices in that pass since `start`. None if the layers are not all alike."""
        chosen = [layer.seen[number] for layer in self._layers if layer.seen]
        are_alike = len(chosen) == self.layers and len({one.shape for one in chosen}) == 1
        return torch.stack(chosen, 1) if are_alike else None

    @torch.no_grad()
    def allow_replay(self, forward_pass: Callable[[], object]) -> None:
        """Raises unless the experts that a trial pass is told to use are those that it uses."""
        for router in self._routers:
            router.areal_replays = True
        self.start()
        forward_pass()
        if (own_TLK := self.choices_TLK()) is not None:
            self.chosen = own_TLK.shape[2]
            self.start(others_TLK := (own_TLK + 1) % self.experts)
            forward_pass()
            used_TLK = self.choices_TLK(-1)  # a layer's experts note theirs after its router
            self.stop()
            if used_TLK is not None and (used_TLK == others_TLK).all():
                self.replays = True
                return
        raise UserError(
            "experts.replay_routing: this model's routers do not take the top k of their scores in a module "
            "of their own, so their choice cannot be replaced. Set experts.replay_routing=false."
        )


def noted(module: Any, own_TK: Tensor, replays: bool = False) -> Tensor:
    """Record the choice of a layer's router or experts. Returns the experts to use."""
    layer: _Layer | None = getattr(module, "areal_layer", None)
    if layer is None:
        return own_TK
    return (
        _route(own_TK, layer.key, replays) if torch.compiler.is_compiling() else layer.route(own_TK, replays)
    )


@torch.library.custom_op("areal_bus::route", mutates_args=())
def _route(own_TK: Tensor, key: Tensor, replays: bool) -> Tensor:
    """An operator, because a compiled layer may have no effect that the compiler can see."""
    return _LAYERS[int(key)].route(own_TK, replays).clone(memory_format=torch.contiguous_format)


_route.register_fake(lambda own_TK, key, replays: own_TK.new_empty(own_TK.shape))


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class _InRouter(TorchFunctionMode):
    def __init__(self, router: Any, autocast_dtype: torch.dtype | None) -> None:
        super().__init__()
        self._router, self._autocast_dtype = router, autocast_dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, router = kwargs or {}, self._router
        if function is F.linear and self._autocast_dtype and args[0].dtype == torch.float32:
            # The router has asked for fp32. It gets that, on the weights that the generator has.
            weights: Any = [None if one is None else one.to(self._autocast_dtype).float() for one in args[1:]]
            with torch.autocast(args[0].device.type, enabled=False):
                return function(args[0], *weights, **options)
        result = function(*args, **options)
        is_top_k = function is torch.topk or function is Tensor.topk
        if is_top_k and router.areal_replays and args[0].shape[1:] == (router.areal_experts,):
            chosen_TK = noted(router, result[1], replays=True)
            return _TopK(args[0].gather(1, chosen_TK), chosen_TK)
        return result


@cache
def _watched(kind: Any) -> Any:
    """A subclass, because a `forward` set on each router would make each layer compile separately."""

    def watched(self: Any, dtype: torch.dtype | None, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        with _InRouter(self, dtype):
            return kind.forward(self, hidden.to(dtype or hidden.dtype), *arguments, **options)

    def forward(self: Any, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if not (dtype or self.areal_replays):
            return kind.forward(self, hidden, *arguments, **options)
        if not torch.compiler.is_compiling():
            return watched(self, dtype, hidden, *arguments, **options)
        # The compiler takes a mode for a side effect that recomputing would repeat. This one is left again.
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return unchecked(watched, self, dtype, hidden, *arguments, **options)

    return type(kind.__name__, (kind,), {"forward": forward})


def _freeze_balancing_biases(block: nn.Module, kept_in_fp32: Any) -> None:
    """They only steer the choice, and get no gradient. As buffers, nothing rounds them or decays them."""
    for name, weight in list(block.named_parameters()):
        if name.endswith(("correction_bias", "expert_bias")) and any(part in name for part in kept_in_fp32):
            path, _, attribute = name.rpartition(".")
            delattr(holder := block.get_submodule(path), attribute)
            holder.register_buffer(attribute, weight.detach().clone())
