"""Trying an adapter's swap at start-up, with random adapters on the layers that the run will adapt.

An adapter must change the scores, and decoding must see it as scoring does. An engine that has adapter
kernels of its own must also apply one to each kind of layer, and agree with the same adapter merged into the
weights. If it does not, it merges from then on.
"""

import math
import re
import statistics
import tempfile
from collections.abc import Collection
from pathlib import Path

import structlog
import torch

from areal_bus.engines.protocol import Engine, Merging, ModelInput, NotFinite, Sampling
from areal_bus.models.adapter_weights import LowRank, write_matrices
from areal_bus.models.lora_targets import Layers, features, is_transposed
from areal_bus.system.threads import in_thread

log = structlog.get_logger()
_RANK, _SAMPLED_TOKENS = 4, 12
_EVERYWHERE, _ON_ONE_KIND = 0.2, 1.0  # the size of what is added to an output, as a share of the input's
_SHARE = 0.5  # of an adapter's effect, by which two ways of applying it may differ in rounding
_ROUNDING = 0.02
_NOISE_FACTOR = 4  # in int8, decoding and scoring differ a good deal even with no adapter


def mean_gap(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))


class AdapterCheck:
    """`noise` is the gap between two scores of `ids` with the same weights. It leaves an adapter in place."""

    def __init__(self, engine: Engine, layers: Layers, ids: list[int], noise: float) -> None:
        self._engine, self._layers, self._noise = engine, layers, noise
        half = max(len(ids) // 2, 1)  # after a prompt of one token, bf16's rounding is ten times as large
        self._prompt, self._ids = ModelInput(ids[:half]), ids[half:]

    async def fault(self) -> str | None:
        engine = self._engine
        if isinstance(engine, Merging) and not engine.merges_adapters:
            try:
                finding = await self._in_applying() or await self._in_the_kernels(engine)
            except Exception as error:  # vLLM passes on its workers' errors as plain exceptions
                finding = f"{type(error).__name__}: {error}"[:500]
            engine.merges_adapters = bool(finding)
            if not finding:
                return None
            log.warning(
                "the engine's own LoRA fails here, so each swap merges the adapter and reloads the weights",
                reason=finding,
            )
        try:
            return await self._in_applying()
        except NotFinite:
            return "its logprobs with an adapter are not finite"

    async def _in_applying(self) -> str | None:
        await self._swap(self._layers, _EVERYWHERE)
        ids, adapted, gap = await self._sample_and_score()
        await self._swap(self._layers, 0.0)
        plain, (*_, usual_gap) = await self._engine.score(self._prompt, ids), await self._sample_and_score()
        # A model that finds all tokens equally likely scores the same with any adapter.
        if (effect := mean_gap(adapted, plain)) <= self._noise and len(set(plain)) > 1:
            return "an adapter does not change its logprobs"
        if not gap <= max(_SHARE * effect, _NOISE_FACTOR * usual_gap, _ROUNDING):
            return "with an adapter, it samples with other logprobs than it scores"
        return None

    async def _sample_and_score(self) -> tuple[list[int], list[float], float]:
        """The ids, their scores, and how far those are from the logprobs that they were sampled with."""
        sampled = await self._engine.generate(self._prompt, Sampling(min(_SAMPLED_TOKENS, len(self._ids))))
        scores = await self._engine.score(self._prompt, sampled.ids)
        return sampled.ids, scores, mean_gap(sampled.logprobs, scores)

    async def _in_the_kernels(self, engine: Merging) -> str | None:
        plain, by_kind = await self._score(self._layers, 0.0), dict[str, list[str]]()
        for name in self._layers:
            by_kind.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(name)
        for kind, names in by_kind.items():
            if mean_gap(await self._score(names, _ON_ONE_KIND), plain) <= self._noise:
                return f"it ignores an adapter on {kind}"
        applied = await self._score(self._layers, _EVERYWHERE)
        engine.merges_adapters = True
        merged = await self._score(self._layers, _EVERYWHERE)
        if not (gap := mean_gap(applied, merged)) <= max(_SHARE * mean_gap(merged, plain), _ROUNDING):
            return f"its logprobs differ from the merged model's by {gap:.2g} on average"
        return None

    async def _score(self, names: Collection[str], size: float) -> list[float]:
        await self._swap(names, size)
        return await self._engine.score(self._prompt, self._ids)

    async def _swap(self, names: Collection[str], size: float) -> None:
        with tempfile.TemporaryDirectory(prefix="areal-bus-adapter-") as folder:
            layers = {name: self._layers[name] for name in names}
            await in_thread(write_random_adapter, Path(folder), layers, size)
            await self._engine.swap(Path(folder), 0)


def write_random_adapter(folder: Path, layers: Layers, size: float) -> None:
    generator, matrices = torch.Generator().manual_seed(0), {}
    for name, layer in layers.items():
        inputs, outputs = features(layer)
        down_RI = torch.randn(_RANK, inputs, generator=generator) / math.sqrt(inputs)
        up_OR = torch.randn(outputs, _RANK, generator=generator) * size / math.sqrt(_RANK)
        matrices[name] = LowRank(down_RI, up_OR)
    write_matrices(folder, matrices, fan_in_fan_out=any(map(is_transposed, layers.values())))
