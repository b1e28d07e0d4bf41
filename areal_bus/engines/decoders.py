"""The next token's logits for a changing set of answers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from areal_bus.engines.fused_llama import FusedLlama
from areal_bus.engines.kv_cache import Decode, KvCache, Prefill
from areal_bus.engines.protocol import Sampling
from areal_bus.engines.sampling import Draft
from areal_bus.models import self_check
from areal_bus.models.attention import Layout
from areal_bus.models.causal import CausalModel
from areal_bus.models.llama_layout import has_llama_layout
from areal_bus.models.pack import Pack, Tree

PREFILL_TOKENS = 8192
CPU_PREFILL_TOKENS = 512  # whose activations stay in the processor's cache
Hidden = Callable[[Tensor, Tensor, Layout], Tensor]


class Decoder(Protocol):
    drafts: list[Draft]

    def has_room(self, draft: Draft) -> bool: ...
    def add(self, draft: Draft) -> None: ...
    def remove(self, draft: Draft) -> None: ...
    def forget(self) -> None:
        """Drop all that the weights computed. The next call of `next_logits` computes it again."""

    def next_logits(self) -> Tensor:
        """One row for each of `drafts`, in order."""


class BatchDecoder:
    """One forward pass for all answers. The cache holds each one's tokens but the last."""

    def __init__(self, model: CausalModel, max_concurrent: int, hidden: Hidden | None = None) -> None:
        self.drafts: list[Draft] = []
        self.cache = KvCache(max_concurrent)
        self._model, self._hidden = model, hidden or model.hidden
        self._uncached: set[Draft] = set()

    def has_room(self, draft: Draft) -> bool:
        drafts = [*self.drafts, draft]
        return len(drafts) * max(each.longest for each in drafts) <= self.cache.max_tokens

    def add(self, draft: Draft) -> None:
        self.drafts.append(draft)
        self._uncached.add(draft)

    def remove(self, draft: Draft) -> None:
        row, last = self.drafts.index(draft), self.drafts.pop()
        self._uncached.discard(draft)
        if last is not draft:
            self.drafts[row] = last
            if last not in self._uncached:
                self.cache.move(len(self.drafts), row, last.length)

    def forget(self) -> None:
        self._uncached = set(self.drafts)

    def next_logits(self) -> Tensor:
        model, length = self._model, max(draft.length for draft in self.drafts)
        self.cache.reserve(len(self.drafts), length, max(draft.longest for draft in self.drafts))
        for trees, rows in self._prefills():
            pack = Pack(trees, model.device)
            self._hidden(pack.ids_T, pack.positions_T, Prefill(self.cache, pack, model.layout(pack), rows))
        self._uncached.clear()
        last_tokens = [(draft.last_id, draft.length - 1) for draft in self.drafts]
        ids_B, positions_B = torch.tensor(last_tokens, device=model.device).unbind(1)
        return model.logits(self._hidden(ids_B, positions_B, Decode(self.cache, positions_B, length)))

    def _prefills(self) -> Iterator[tuple[list[Tree], list[int]]]:
        """Packs of bounded size, in which answers to one prompt share it."""
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for row, draft in enumerate(self.drafts):
            if draft in self._uncached and draft.length > 1:
                by_prompt.setdefault(draft.prompt, []).append(row)
        limit = (
            min(PREFILL_TOKENS, CPU_PREFILL_TOKENS) if self._model.device.type == "cpu" else PREFILL_TOKENS
        )
        trees: list[Tree] = []
        rows: list[int] = []
        tokens = 0
        for prompt, its_rows in by_prompt.items():
            branches: list[list[int]] = []
            for row in its_rows:
                if not branches:
                    trees.append(Tree(prompt[:-1], branches))
                    tokens += len(prompt) - 1
                branches.append([prompt[-1], *self.drafts[row].completion.ids][:-1])
                rows.append(row)
                tokens += len(branches[-1])
                if tokens >= limit and (branches[-1] or row == its_rows[-1]):
                    yield trees, rows
                    trees, rows, branches, tokens = [], [], [], 0
        if rows:
            yield trees, rows


class SoloDecoder:
    """One forward pass per answer, with the model's own cache. For architectures that take no `Layout`."""

    def __init__(self, model: CausalModel) -> None:
        self.drafts: list[Draft] = []
        self._model = model
        self._caches: dict[Draft, dict[str, Any]] = {}

    def has_room(self, draft: Draft) -> bool:
        return True

    def add(self, draft: Draft) -> None:
        self.drafts.append(draft)

    def remove(self, draft: Draft) -> None:
        self.drafts.remove(draft)
        self._caches.pop(draft, None)

    def forget(self) -> None:
        self._caches.clear()

    def next_logits(self) -> Tensor:
        return torch.stack([self._advance(draft) for draft in self.drafts])

    def _advance(self, draft: Draft) -> Tensor:
        cache = self._caches.get(draft, {})
        ids = [draft.last_id] if cache else [*draft.prompt, *draft.completion.ids]
        output = self._model.pretrained(
            torch.tensor([ids], device=self._model.device), use_cache=True, **cache
        )
        self._caches[draft] = {
            name: output[name] for name in ("past_key_values", "cache_params") if name in output
        }
        logits_V: Tensor = output.logits[0, -1].float()
        return logits_V


def choose_decoder(model: CausalModel, max_concurrent: int, may_fuse: bool = True) -> Decoder:
    """The fastest that, decoding from its cache, gives the logits of a whole forward pass."""
    if not model.packs:
        return SoloDecoder(model)
    ways: dict[str, Hidden] = {"batched decoding": model.hidden}
    if may_fuse and model.device.type == "cpu" and has_llama_layout(model.pretrained):
        ways = {"fused decoding": FusedLlama(model).hidden, **ways}
    ids = model.ordinary_ids(42)
    prompts = [tuple(ids[start:end]) for start, end in pairwise((0, 5, 11, 20, 30, 42))]

    def decode(hidden: Hidden) -> self_check.Results:
        decoder = BatchDecoder(model, max_concurrent, hidden)
        for prompt in prompts:
            decoder.add(Draft(prompt, Sampling(max_new_tokens=1)))
        return [_centred(decoder.next_logits())]

    with torch.inference_mode():
        pack = Pack([Tree((), prompts)], model.device)
        hidden_TE = model.hidden(pack.ids_T, pack.positions_T, pack)
        expected_BV = _centred(model.logits(hidden_TE[[path[-1] for path in pack.paths]]))
        limit = self_check.tolerance(model.pretrained.dtype, whole_layers=True)
        for name, hidden in ways.items():
            if self_check.agrees(name, partial(decode, hidden), [expected_BV], limit):
                return BatchDecoder(model, max_concurrent, hidden)
    model.stop_packing()
    return SoloDecoder(model)


def _centred(logits_BV: Tensor) -> Tensor:
    """A trained model's logits share a large offset, which sampling ignores and which would hide errors."""
    return logits_BV - logits_BV.mean(1, keepdim=True)
