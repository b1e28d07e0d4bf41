"""The next token's logits, one answer at a time, for models that cannot be packed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from areal_bus.engines.own_cache import OwnCache, RetainedCaches, can_continue
from areal_bus.engines.sampling import Generation
from areal_bus.models import self_check
from areal_bus.models.causal import CausalModel
from areal_bus.models.placed_images import Segment


class SoloDecoder:
    """One forward pass per answer, with the model's own cache."""

    def __init__(self, model: CausalModel) -> None:
        self.generations: list[Generation] = []
        self.max_retained_bytes = 1 << 62
        self.retained = RetainedCaches()
        self.budget_bytes: int | None = None  # running answers may exceed it, but then nothing is retained
        self._model, self._reuses = model, can_continue(model, self_check.centred)
        self._caches: dict[Generation, OwnCache] = {}
        self._outdated: set[OwnCache] = set()

    def has_room(self, generation: Generation) -> bool:
        return True

    def add(self, generation: Generation) -> None:
        self.generations.append(generation)

    def remove(self, generation: Generation) -> None:
        self.generations.remove(generation)
        cache = self._caches.pop(generation, None)
        if cache in self._outdated:
            self._outdated.remove(cache)
        elif cache and self._reuses and generation.may_be_extended:
            self.retained.add(cache, generation.sampling.episode_has_ended)
            self._shrink()

    def forget(self) -> None:
        self._caches.clear()
        self.stop_sharing()

    def stop_sharing(self) -> None:
        self.retained.clear()
        self._outdated = set(self._caches.values())

    def tidy(self, waiting: Iterable[Generation]) -> None:
        self.retained.drop_ended()

    def next_logits(self) -> Tensor:
        logits_BV = torch.stack([self._advance(generation) for generation in self.generations])
        self._shrink()
        return logits_BV

    def _advance(self, generation: Generation) -> Tensor:
        model, cache = self._model, self._caches.get(generation)
        is_long = model.longrope.is_long(generation.length)
        if cache is None or model.longrope.has_just_grown_long(generation.length):
            self._outdated.discard(self._caches.pop(generation, None))
            self._shrink()  # for the prompts that were prefilled before this one
            cache = self._caches[generation] = self._longest_prefix(generation.ids[:-1], is_long)
        unread = Segment(generation.images, len(cache.ids), generation.length)
        with model.longrope.reading_as_long(is_long), model.vision.showing([unread]):
            return cache.read(model, generation.ids[len(cache.ids) :])[-1].float()

    def _longest_prefix(self, ids: list[int], is_long: bool) -> OwnCache:
        usable = {
            cache: cache.usable_tokens(ids)
            for cache in (*self._caches.values(), *self.retained.entries)
            if self._reuses and cache not in self._outdated
            if self._model.longrope.is_long(len(cache.ids)) == is_long
        }
        if not any(usable.values()):
            return OwnCache()
        best = max(usable, key=usable.__getitem__)
        return best.copy(usable[best])

    def _shrink(self) -> None:
        limit = self.max_retained_bytes
        if self.retained.entries and self.budget_bytes is not None:
            limit = min(limit, self.budget_bytes - sum(cache.size_bytes for cache in self._caches.values()))
        self.retained.shrink(limit)
