"""Continuous batching over any causal transformers model, on a CPU or a GPU."""

import asyncio
import math
import os
from collections import deque
from collections.abc import Callable
from itertools import groupby, islice
from pathlib import Path
from typing import NoReturn

import torch

from areal_bus.config.schema import Config
from areal_bus.engines.adapters import LiveAdapter
from areal_bus.engines.decoders import CPU_PREFILL_TOKENS, PREFILL_TOKENS, BatchDecoder, choose_decoder
from areal_bus.engines.int8 import int8_layers
from areal_bus.engines.protocol import Completion, ModelInput, NotFinite, Sampling, checked_scores
from areal_bus.engines.sampling import Generation, sample
from areal_bus.engines.scoring import Scorer
from areal_bus.engines.torch_routes import RouteRecorder
from areal_bus.errors import UserError
from areal_bus.models.causal import CausalModel, compute_dtype, load_pretrained
from areal_bus.models.experts import try_grouped_experts
from areal_bus.models.lora_targets import layers_to_try
from areal_bus.models.routes import routing_bytes
from areal_bus.models.vision_check import start_vision
from areal_bus.system.devices import THREADS_ALONE
from areal_bus.system.threads import SerialThread
from areal_bus.weights.tensors import load_into

# A larger batch is hardly faster. It delays the oldest answers, and gives a swap more caches to recompute.
CPU_ANSWERS_PER_THREAD = 64
CPU_PREFIX_CACHE_GB = 4


class TorchEngine:
    """Answers join and leave between tokens. All tensor work happens on `thread`, one call at a time."""

    def __init__(
        self,
        config: Config,
        model: Path,
        on_gpu: bool,
        context: int,
        thread: SerialThread,
        is_alone: Callable[[], bool] = bool,
    ) -> None:
        self.version = 0
        self.sampled_tokens = 0
        device = torch.device("cuda" if on_gpu else "cpu")
        dtype = compute_dtype(config.dtype, device, model)
        self._model = CausalModel(load_pretrained(model, dtype, device))
        self._model.try_flash_attention(device, dtype)
        try_grouped_experts(self._model.pretrained, device, dtype)
        self._routes = RouteRecorder(self._model.routers, config.experts.replay_routing)
        self.routing_bytes = routing_bytes(config, model) if self._model.routers.layers else 0
        self._threads = torch.get_num_threads()
        self._max_running = config.generator.max_concurrent
        if not on_gpu:
            self._max_running = min(self._max_running, CPU_ANSWERS_PER_THREAD * self._threads)
        self._decoder = choose_decoder(self._model, self._max_running, not config.generator.int8)
        start_vision(self._model, model, config.images, dtype)
        self._keeps_cache = config.generator.swap == "keep_cache"
        self._int8_layers = int8_layers(self._model.pretrained) if config.generator.int8 else []
        self._adapter = LiveAdapter(self._model.pretrained, model)
        self.adapted_layers = layers_to_try(self._model.pretrained, config)
        self._thread, self._is_alone = thread, is_alone
        self._scorer = Scorer(self._model, thread, config.train.micro_batch_tokens)
        self._threads_alone = int(os.environ.get(THREADS_ALONE, self._threads))
        self._arrived: list[Generation] = []  # handed over between tokens, so that a group joins together
        self._waiting: deque[Generation] = deque()
        self._finished: dict[Generation, asyncio.Event] = {}
        self._has_work = asyncio.Event()
        if (gigabytes := config.generator.prefix_cache_gb) is not None:
            self._decoder.max_retained_bytes = int(gigabytes * 1e9)
        elif not on_gpu:
            self._decoder.max_retained_bytes = CPU_PREFIX_CACHE_GB * 10**9
        if on_gpu:
            free_bytes, _ = torch.cuda.mem_get_info()
            self.limit_cache(int(free_bytes * config.generator.gpu_memory), context)

    def limit_cache(self, budget_bytes: int, context: int) -> None:
        """The budget is for running answers, and finished turns are retained in what those leave."""
        if not isinstance(self._decoder, BatchDecoder):
            self._decoder.budget_bytes = budget_bytes
            return
        # The cache learns its shapes from the first token.
        self._step([Generation((0, 0), Sampling(max_new_tokens=1))])
        self._decoder.forget()
        cache = self._decoder.cache
        cache.max_tokens = budget_bytes // cache.bytes_per_token
        if (tokens := max(cache.max_tokens - cache.state_tokens, 0)) < context:
            raise UserError(
                f"the free GPU memory holds a cache of {tokens} tokens, and one answer may need "
                f"{context}. Lower rollout.max_new_tokens or train.micro_batch_tokens, or use another GPU."
            )

    @property
    def busy(self) -> bool:
        return bool(self._finished)

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            arrived, self._arrived = self._arrived, []
            for generation in await self._thread(self._step, arrived):
                if finished := self._finished.get(generation):
                    finished.set()
            if self._waiting or self._decoder.generations:
                self._has_work.set()

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        generation = Generation(tuple(self._ids_of(prompt)), sampling)
        if sampling.on_start:
            sampling.on_start(generation.completion)
        finished = self._finished[generation] = asyncio.Event()
        self._arrived.append(generation)
        self._has_work.set()
        try:
            await finished.wait()
            if generation.error:
                raise generation.error
            if generation.has_diverged:
                raise NotFinite(generation.completion.versions[-1])
            self._routes.finish(generation)
            return generation.completion
        finally:
            generation.abandoned = True
            del self._finished[generation]

    async def score(self, prompt: ModelInput, ids: list[int]) -> list[float]:
        return checked_scores(await self._scorer.score(self._ids_of(prompt), ids), self.version)

    def _ids_of(self, prompt: ModelInput) -> list[int]:
        if prompt.media:
            self._model.vision.require_images()
        return prompt.ids_with_images()

    async def swap(self, weights: Path, version: int) -> None:
        await self._thread(self._load, weights, version)

    async def overwrite_weights(self, value: float) -> None:
        await self._thread(self._overwrite, value)

    @torch.no_grad()
    def _overwrite(self, value: float) -> None:
        for weight in self._model.pretrained.parameters():
            weight.fill_(value)
        self._model.vision.forget_if_the_tower_changed()
        self._decoder.stop_sharing()
        if math.isfinite(value):  # int8 has no NaN
            for layer in self._int8_layers:
                layer.quantise()

    def _load(self, weights: Path, version: int) -> None:
        if whole := self._adapter.weights_for(weights):
            load_into(self._model.pretrained, whole)
            for layer in self._int8_layers:
                layer.quantise()
        self._adapter.follow(weights)
        self._model.vision.forget_if_the_tower_changed()
        if self._keeps_cache:
            self._decoder.stop_sharing()
        else:
            self._decoder.forget()
        self.version = version

    def _admit(self) -> None:
        """Answers to one prompt wait until they fit together, so that it is prefilled once for them.

        Images join a few at a time. The tower is slow, and would hold up running answers and swaps.
        """
        image_tokens = CPU_PREFILL_TOKENS if self._model.device.type == "cpu" else PREFILL_TOKENS
        while self._waiting and image_tokens > 0:
            oldest = islice(self._waiting, max(1, self._max_running // 2))  # a larger group joins in parts
            group = list(next(groupby(oldest, key=lambda generation: generation.prompt))[1])
            if len(self._decoder.generations) + len(group) > self._max_running:
                return
            for generation in group:
                if not self._decoder.has_room(generation):
                    return
                self._decoder.add(self._waiting.popleft())
            image_tokens -= sum(len(image.places) for image in group[0].images)

    @torch.inference_mode()
    def _step(self, arrived: list[Generation]) -> list[Generation]:
        """Sample one token for every running answer. Returns those that it finished."""
        decoder, threads = self._decoder, self._threads_alone if self._is_alone() else self._threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        for generation in [generation for generation in decoder.generations if generation.abandoned]:
            decoder.remove(generation)
        self._waiting = deque(
            generation for generation in (*self._waiting, *arrived) if not generation.abandoned
        )
        self._admit()
        if not decoder.generations:
            return []
        sample(self._routes.next_logits(decoder), decoder.generations, self.version)
        self.sampled_tokens += len(decoder.generations)
        finished = [generation for generation in decoder.generations if generation.finished]
        if finished:
            decoder.tidy(reversed(self._waiting))
        for generation in reversed(finished):
            decoder.remove(generation)
        return finished


create = TorchEngine
