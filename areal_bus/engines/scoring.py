"""The torch engine's `score`: calls that come together share passes, and each shared prefix is read once."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from areal_bus.engines.prefix_cache import shared_length
from areal_bus.models.causal import CausalModel
from areal_bus.models.pack import Fork, Pack
from areal_bus.models.placed_images import Segment, placed_in_ids
from areal_bus.system.threads import SerialThread

_LOGITS_AT_ONCE = 256  # tokens


class _Call(NamedTuple):
    inputs: list[int]  # the prompt, and all of the targets but the last
    targets: list[int]
    result: asyncio.Future[list[float]]


class Scorer:
    """It keeps no KV cache. A pass holds about `pass_tokens` tokens, or one sequence that is longer."""

    def __init__(self, model: CausalModel, thread: SerialThread, pass_tokens: int) -> None:
        self._model, self._thread = model, thread
        self._pass_tokens = pass_tokens
        self._waiting: list[_Call] = []
        self._scoring: asyncio.Task[None] | None = None

    async def score(self, prompt_ids: list[int], ids: list[int]) -> list[float]:
        call = _Call(prompt_ids + ids[:-1], ids, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if not self._scoring or self._scoring.done():
            self._scoring = asyncio.create_task(self._score_all())
        return await call.result

    async def _score_all(self) -> None:
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            for calls, forks in _passes(waiting, self._pass_tokens if self._model.packs else 0):
                try:
                    scores = await self._thread(self._run, calls, forks)
                except Exception as error:
                    for call in calls:
                        if not call.result.done():
                            call.result.set_exception(error)
                    continue
                for call, logprobs in zip(calls, scores, strict=True):
                    if not call.result.done():  # it may have been cancelled
                        call.result.set_result(logprobs)

    @torch.inference_mode()
    def _run(self, calls: list[_Call], forks: list[Fork]) -> list[list[float]]:
        model, pack = self._model, Pack([forks], self._model.device)
        counts = [len(call.targets) for call in calls]
        places_N = np.concatenate([path[-count:] for path, count in zip(pack.paths, counts, strict=True)])
        segments = [
            Segment(placed_in_ids(call.inputs), fork.shared, len(call.inputs))
            for call, fork in zip(calls, forks, strict=True)
        ]
        with model.vision.showing(segments, pack.visibility):
            hidden_NE = model.hidden_as_sampled(pack)[torch.from_numpy(places_N).to(model.device)]
        targets_N = pack.ids_T.new_tensor([token for call in calls for token in call.targets])
        chunks = zip(hidden_NE.split(_LOGITS_AT_ONCE), targets_N.split(_LOGITS_AT_ONCE), strict=True)
        losses = [F.cross_entropy(model.logits(hidden), ids, reduction="none") for hidden, ids in chunks]
        return [part.tolist() for part in torch.cat(losses).neg().cpu().split(counts)]


def _passes(waiting: list[_Call], limit: int) -> Iterator[tuple[list[_Call], list[Fork]]]:
    """In sorted order, the sequence that shares most with each is the one before it."""
    calls: list[_Call] = []
    forks: list[Fork] = []
    tokens = 0
    for call in sorted(waiting, key=lambda call: call.inputs):
        shared = shared_length(calls[-1].inputs, call.inputs) if calls else 0
        if calls and (not limit or tokens + len(call.inputs) - shared > limit):
            yield calls, forks
            calls, forks, tokens, shared = [], [], 0, 0
        forks.append(Fork(len(calls) - 1, shared, call.inputs[shared:]))
        calls.append(call)
        tokens += len(call.inputs) - shared
    yield calls, forks
