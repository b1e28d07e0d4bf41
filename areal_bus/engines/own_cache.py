"""Continuing from a copy of a model's own cache, for models that run one sequence at a time."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from areal_bus.engines.prefix_cache import HasEnded, shared_length
from areal_bus.models import self_check
from areal_bus.models.causal import CausalModel


@dataclass(eq=False)
class OwnCache:
    ids: list[int] = field(default_factory=list)  # those that it has read
    arguments: dict[str, Any] = field(default_factory=dict)  # which give it to the model

    @property
    def size_bytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in _tensors(self.arguments))

    def read(self, model: CausalModel, ids: list[int]) -> Tensor:
        """The logits after each of these further tokens."""
        output = model.pretrained(torch.tensor([ids], device=model.device), use_cache=True, **self.arguments)
        self.arguments = {
            name: output[name] for name in ("past_key_values", "cache_params") if name in output
        }
        if self.arguments:
            self.ids += ids
        logits_TV: Tensor = output.logits[0]
        return logits_TV

    def usable_tokens(self, ids: list[int]) -> int:
        """A recurrent state, or a window that has begun to slide, cannot go back to an earlier token."""
        shared = shared_length(self.ids, ids)
        return shared if shared == len(self.ids) or self.can_go_back else 0

    @property
    def can_go_back(self) -> bool:
        return all(
            type(layer) is DynamicLayer
            or (type(layer) is DynamicSlidingWindowLayer and len(self.ids) < layer.sliding_window)
            for cache in self.arguments.values()
            for layer in getattr(cache, "layers", None) or [None]
        )

    def copy(self, tokens: int) -> "OwnCache":
        arguments = copy.deepcopy(self.arguments)
        if tokens < len(self.ids):
            for cache in arguments.values():
                cache.crop(tokens - len(self.ids))
        return OwnCache(self.ids[:tokens], arguments)


class _Entry(NamedTuple):
    size_bytes: int
    episodes: list[HasEnded]


class RetainedCaches:
    """The caches of finished turns, oldest first."""

    def __init__(self) -> None:
        self.entries: dict[OwnCache, _Entry] = {}

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.entries.values())

    def add(self, cache: OwnCache, episode: HasEnded) -> None:
        episodes = [episode]
        if cache.can_go_back:  # so it can stand in for the turns that it extends
            for earlier in [other for other in self.entries if other.ids == cache.ids[: len(other.ids)]]:
                episodes += [has_ended for has_ended in self.entries.pop(earlier).episodes if not has_ended()]
        self.entries[cache] = _Entry(cache.size_bytes, episodes)

    def shrink(self, limit_bytes: int) -> None:
        excess = self.size_bytes - limit_bytes
        while excess > 0 and self.entries:
            excess -= self.entries.pop(next(iter(self.entries))).size_bytes

    def drop_ended(self) -> None:
        for cache, entry in list(self.entries.items()):
            if all(has_ended() for has_ended in entry.episodes):
                del self.entries[cache]

    def clear(self) -> None:
        self.entries.clear()


def can_continue(model: CausalModel, centred: Callable[[Tensor], Tensor]) -> bool:
    """Some recurrent models start afresh, or fail, when more than one token follows their cache."""
    ids, known = model.ordinary_ids(16), 9

    def continued() -> self_check.Results:
        first = OwnCache()
        first.read(model, ids[:known])
        # In bf16 a lost state could pass for rounding, so NaN in each kind of state must reach the logits.
        for shape in {tensor.shape for tensor in _tensors(first.arguments) if tensor.is_floating_point()}:
            spoiled = first.copy(known)
            for tensor in _tensors(spoiled.arguments):
                if tensor.shape == shape and tensor.is_floating_point():
                    tensor.fill_(torch.nan)
            if shape.numel() and spoiled.read(model, ids[known:]).isfinite().all():
                raise NotImplementedError("the model ignores part of its cache when several tokens follow")
        results = [first.copy(known).read(model, ids[known:])]
        if first.can_go_back:
            results.append(first.copy(known - 2).read(model, ids[known - 2 :])[2:])
        return [centred(logits_TV.float()) for logits_TV in (results[0], results[-1])]

    with torch.inference_mode(), model.longrope.reading_as_long(model.longrope.is_long(len(ids))):
        whole = OwnCache()
        expected_TV = centred(whole.read(model, ids)[known:].float())
        limit = self_check.tolerance(model.pretrained.dtype, whole_layers=True)
        return bool(whole.ids) and self_check.agrees("prefix caching", continued, [expected_TV] * 2, limit)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _tensors(vars(value))
