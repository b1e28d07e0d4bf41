"""The next token's logits for a changing set of answers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from areal_bus.engines.fused_llama import FusedLlama
from areal_bus.engines.kv_cache import Decode, KvCache
from areal_bus.engines.prefill import Part, Prefill, Row, plan_passes
from areal_bus.engines.prefix_cache import PrefixCache, StatePrefixCache
from areal_bus.engines.protocol import Sampling
from areal_bus.engines.recurrent_cache import DecodeRecurrence, PrefillRecurrence, RecurrentCache
from areal_bus.engines.recurrent_prefill import plan_recurrent_passes
from areal_bus.engines.sampling import Generation
from areal_bus.engines.solo_decoder import SoloDecoder as SoloDecoder
from areal_bus.models import self_check
from areal_bus.models.attention import AttentionLayout
from areal_bus.models.causal import CausalModel
from areal_bus.models.llama_layout import has_llama_layout
from areal_bus.models.pack import Pack, Tree
from areal_bus.models.placed_images import Segment

PREFILL_TOKENS = 8192
CPU_PREFILL_TOKENS = 512  # few enough that the activations stay in the processor's cache
_NO_LIMIT = 1 << 62
Hidden = Callable[[Tensor, Tensor, AttentionLayout], Tensor]


class BatchDecoder:
    """One forward pass for all answers. The cache holds each one's tokens but the last."""

    def __init__(self, model: CausalModel, max_concurrent: int, hidden: Hidden | None = None) -> None:
        self.generations: list[Generation] = []
        self.cache = KvCache(max_concurrent)
        self.prefixes = PrefixCache()
        self.max_retained_bytes = _NO_LIMIT
        self._model, self._hidden = model, hidden or model.hidden
        self._cached: dict[Generation, list[int]] = {}  # the ids in each row that is filled
        self._outdated: set[Generation] = set()

    def has_room(self, generation: Generation) -> bool:
        generations = [*self.generations, generation]
        row_tokens = max(other.max_length for other in generations) + self.cache.state_tokens
        return len(generations) * row_tokens <= self.cache.max_tokens

    def add(self, generation: Generation) -> None:
        self.generations.append(generation)

    def remove(self, generation: Generation) -> None:
        row, last = self.generations.index(generation), self.generations.pop()
        ids = self._cached.pop(generation, None)
        if ids and generation not in self._outdated and generation.may_be_extended:
            self._retain(row, ids, self._model.longrope.is_long(len(ids)), generation)
        self._outdated.discard(generation)
        if last is not generation:
            self.generations[row] = last
            if last in self._cached:
                self.cache.move(len(self.generations), row, len(self._cached[last]))

    def forget(self) -> None:
        """Drop all that the weights computed. The next call of `next_logits` computes it again."""
        self._cached.clear()
        self.stop_sharing()

    def stop_sharing(self) -> None:
        """Running answers go on with their caches, but no other gets anything that was computed so far."""
        self.prefixes.clear()
        self._outdated = set(self._cached)

    def tidy(self, waiting: Iterable[Generation]) -> None:
        """Free what ended episodes left, and have what `waiting` will use be evicted last, in its order.

        Episodes take turns, so by age alone a cache that is too small would lose each entry before its use.
        """
        self.prefixes.drop_ended()
        if self.prefixes.has_evicted:
            for generation in waiting:
                self.prefixes.find(generation.ids, self._model.longrope.is_long(generation.length))

    def next_logits(self) -> Tensor:
        """One row for each of `generations`, in order."""
        model, length = self._model, max(generation.length for generation in self.generations)
        max_length = max(generation.max_length for generation in self.generations)
        self.cache.reserve(len(self.generations), length, max_length, self.prefixes.shrink)
        self._fill_caches()
        for generation, ids in self._cached.items():
            ids.append(generation.last_id)
        last_tokens = [(generation.last_id, generation.length - 1) for generation in self.generations]
        ids_B, positions_B = torch.tensor(last_tokens, device=model.device).unbind(1)
        shown = self.generations if any(generation.images for generation in self.generations) else ()
        segments = [Segment(one.images, one.length - 1, one.length) for one in shown]
        with model.vision.showing(segments) as has_images:
            hidden = model.hidden if has_images else self._hidden
            return model.logits(hidden(ids_B, positions_B, self._decode(positions_B, length)))

    @property
    def _retained_limit(self) -> int:
        return min(self.cache.spare_tokens, self.max_retained_bytes // self.cache.bytes_per_token)

    def _retain(self, row: int, ids: list[int], is_long: bool, generation: Generation) -> None:
        read, limit = partial(self.cache.read, row), self._retained_limit - self.cache.state_tokens
        self.prefixes.add(ids, is_long, read, generation.sampling.episode_has_ended, limit)

    def _decode(self, positions_B: Tensor, length: int) -> Decode:
        return Decode(self.cache, positions_B, length)

    def _plan(self, is_long: bool, filled: list[Row], empty: list[Row], limit: int) -> Iterator[list[Part]]:
        return plan_passes(self.cache, self.prefixes, is_long, filled, empty, limit)

    def _prefill(self, parts: list[Part]) -> Prefill:
        return Prefill(self.cache, parts, self._model.device, bool(self._model.flash_kernel))

    def _fill_caches(self) -> None:
        model = self._model
        empty = {
            generation
            for generation in self.generations
            if generation not in self._cached or model.longrope.has_just_grown_long(generation.length)
        }
        self._cached |= {generation: generation.ids[:-1] for generation in empty}
        self._outdated -= empty
        on_cpu = model.device.type == "cpu"
        limit = min(PREFILL_TOKENS, CPU_PREFILL_TOKENS) if on_cpu else PREFILL_TOKENS
        for is_long in sorted({model.longrope.is_long(generation.length) for generation in empty}):
            filled_rows: list[Row] = []
            empty_rows: list[Row] = []
            for number, generation in enumerate(self.generations):
                if generation not in self._outdated and model.longrope.is_long(generation.length) == is_long:
                    (empty_rows if generation in empty else filled_rows).append(
                        Row(self._cached[generation], number)
                    )
            with model.longrope.reading_as_long(is_long):
                for parts in self._plan(is_long, filled_rows, empty_rows, limit):
                    self._run_prefill(parts)

    def _run_prefill(self, parts: list[Part]) -> None:
        prefill, images = self._prefill(parts), [generation.images for generation in self.generations]
        segments = [Segment(images[row.number], start, len(row.ids)) for row, start, _ in parts]
        with self._model.vision.showing(segments, prefill.visibility) as has_images:
            hidden = self._model.hidden if has_images else self._hidden  # fused layers take only ids
            hidden(prefill.ids_T, prefill.positions_T, prefill)


class RecurrentDecoder(BatchDecoder):
    """For a model with linear attention, whose rows also hold a state."""

    cache: RecurrentCache
    prefixes: StatePrefixCache

    def __init__(self, model: CausalModel, max_concurrent: int, hidden: Hidden | None = None) -> None:
        super().__init__(model, max_concurrent, hidden)
        self.cache, self.prefixes = RecurrentCache(max_concurrent), StatePrefixCache()

    def _fill_caches(self) -> None:
        """A prompt is retained if there is room, because a row cannot go back to it for a late answer."""
        new = [(row, call) for row, call in enumerate(self.generations) if not call.completion.ids]
        super()._fill_caches()
        for row, generation in new:
            ids = self._cached[generation]
            needed = self.prefixes.tokens + len(ids) + self.cache.state_tokens
            if ids and generation.may_be_extended and needed <= self._retained_limit:
                self._retain(row, ids, self._model.longrope.is_long(generation.length), generation)

    def _retain(self, row: int, ids: list[int], is_long: bool, generation: Generation) -> None:
        if len(ids) + self.cache.state_tokens <= self._retained_limit:
            super()._retain(row, ids, is_long, generation)
            self.prefixes.add_state(
                ids, is_long, partial(self.cache.read_state, row), self.cache.state_tokens
            )

    def _decode(self, positions_B: Tensor, length: int) -> Decode:
        layout = super()._decode(positions_B, length)
        layout.recurrence = DecodeRecurrence(self.cache)
        return layout

    def _plan(self, is_long: bool, filled: list[Row], empty: list[Row], limit: int) -> Iterator[list[Part]]:
        return plan_recurrent_passes(self.cache, self.prefixes, is_long, empty, limit)

    def _prefill(self, parts: list[Part]) -> Prefill:
        layout, rows = super()._prefill(parts), [part.row.number for part in parts]
        lengths = [len(part.row.ids) - part.start for part in parts]
        layout.recurrence = PrefillRecurrence(self.cache, rows, lengths, self._model.device)
        return layout


Decoder = BatchDecoder | SoloDecoder


def choose_decoder(model: CausalModel, max_concurrent: int, may_fuse: bool = True) -> Decoder:
    """The fastest decoder whose logits agree with those of a forward pass that uses no cache."""
    if not model.packs:
        return SoloDecoder(model)
    batched = RecurrentDecoder if model.linear_attention.count else BatchDecoder
    candidates: dict[str, Hidden] = {"batched decoding": model.hidden}
    if may_fuse and model.device.type == "cpu" and has_llama_layout(model.pretrained):
        candidates = {"fused decoding": FusedLlama(model).hidden, **candidates}
    ids = model.ordinary_ids(42)
    prompts = [tuple(ids[start:end]) for start, end in pairwise((0, 5, 11, 20, 30, 42))]
    prompts.append((*prompts[2][:6], *ids[:5]))  # it is prefilled after tokens of another row

    def decode(hidden: Hidden) -> self_check.Results:
        decoder = batched(model, max_concurrent, hidden)
        for prompt in prompts:
            decoder.add(Generation(prompt[:-1], Sampling(max_new_tokens=2)))
        decoder.next_logits()  # so that the next step reads what a step wrote
        for generation, prompt in zip(decoder.generations, prompts, strict=True):
            generation.append(prompt[-1], 0.0, 0)
        return [self_check.centred(decoder.next_logits())]

    with torch.inference_mode():
        pack = Pack([Tree((), prompts)], model.device)
        hidden_TE = model.hidden_as_sampled(pack, pack)
        expected_BV = self_check.centred(model.logits(hidden_TE[[path[-1] for path in pack.paths]]))
        limit = self_check.tolerance(model.pretrained.dtype, whole_layers=True)
        for name, hidden in candidates.items():
            if self_check.agrees(name, partial(decode, hidden), [expected_BV], limit):
                return batched(model, max_concurrent, hidden)
    model.stop_packing()
    return SoloDecoder(model)
