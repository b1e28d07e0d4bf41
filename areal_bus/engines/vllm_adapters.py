"""Adapters on vLLM: through its own LoRA kernels, or else merged into the weights as those are loaded again.

A request keeps the adapter's id that it began with. So all requests name one id, and a swap replaces the
matrices behind it. Where the version has no adapter, they are zero.
"""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import structlog
import torch
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest

from areal_bus.config.schema import Config
from areal_bus.errors import EndsTheRun
from areal_bus.models.adapter_weights import (
    LowRank,
    Matrices,
    matrices_for,
    starting_matrices,
    write_matrices,
)
from areal_bus.models.adapters import is_adapter
from areal_bus.models.digests import stamp
from areal_bus.models.loading import load_empty
from areal_bus.models.lora_targets import (
    Layers,
    adapted_layers,
    features,
    is_transposed,
    kinds,
    layers_to_try,
)
from areal_bus.models.source import weight_files
from areal_bus.models.starting_adapter import starting_adapter
from areal_bus.system.threads import in_thread

log = structlog.get_logger()
_NAME, _ID = "policy", 1
_WORKER = "areal_bus.engines.vllm_adapter_worker.AdapterWorkerExtension"


class VllmAdapters:
    """`model` is the folder that vLLM starts from. It is the base of every adapter that is swapped in."""

    def __init__(self, config: Config, model: Path) -> None:
        self._model, self._holds_the_base = model, True
        self._stamps = {path: stamp(path) for path in weight_files(model)}
        layers = adapted_layers(self._empty, config, model) if config.lora.publish == "adapter" else {}
        self.layers: Layers = layers_to_try(self._empty, config, model) if layers else {}
        ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= max(config.lora.rank or 0, 8)]
        self._max_rank = min(ranks, default=0)
        self.request: LoRARequest | None = None  # for every request, if vLLM runs with its own LoRA
        self._options = config.generator.vllm
        self._obstacle = _obstacle(layers, self.layers, self._max_rank)
        if layers and not self._options.get("enable_lora", True):
            self._obstacle = "generator.vllm.enable_lora is false"

    @cached_property
    def _empty(self) -> Any:
        return load_empty(self._model)

    @cached_property
    def _zeros(self) -> Matrices:
        """For layers that an adapter leaves out. vLLM fails on Qwen3.5's in_proj_z without in_proj_qkv."""
        sizes = {name: features(layer) for name, layer in self.layers.items()}
        return {
            name: LowRank(torch.zeros(1, inputs), torch.zeros(outputs, 1))
            for name, (inputs, outputs) in sizes.items()
        }

    def start(self, start: Callable[[dict[str, Any]], Any]) -> Any:
        """`start` makes an AsyncLLM, given more arguments for it."""
        obstacle = self._obstacle
        if self.layers and not obstacle:
            arguments = {
                "enable_lora": True,
                "max_lora_rank": self._max_rank,
                "worker_extension_cls": _WORKER,
            }
            try:
                self._llm = start(arguments | {"lora_target_modules": kinds(self.layers)} | self._options)
            except RuntimeError as error:  # if LoRA is not the cause, the next start fails too
                obstacle = f"vLLM does not start with it: {error}"
            else:
                # With no such folder, a worker that had lost the matrices would fail, and not load old ones.
                self.request = LoRARequest(_NAME, _ID, str(self._model / "no-adapter"))
                return self._llm
        if obstacle:
            log.warning(
                "vLLM's own LoRA is not used, so each swap merges the adapter and reloads the weights",
                reason=obstacle,
            )
        self._llm = start({})
        return self._llm

    async def load_first(self) -> None:
        if (adapter := starting_adapter(self._model)) or self.request:
            matrices = await in_thread(starting_matrices, self._empty, self._model) if adapter else {}
            async with self._staged(None, matrices, merges=not self.request) as load:
                await load()

    @asynccontextmanager
    async def prepared(self, version: Path, merges: bool) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Gives the part of a swap for which generation must pause."""
        adapter = version if is_adapter(version) else starting_adapter(version)
        matrices = await in_thread(lambda: matrices_for(self._empty, adapter)) if adapter else {}
        async with self._staged(None if adapter == version else version, matrices, merges) as load:
            yield load

    @asynccontextmanager
    async def _staged(
        self, weights: Path | None, matrices: Matrices, merges: bool
    ) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """The workers read checked copies, with plain names and scales. No `weights` stands for the base."""
        fits = all(name in self.layers and len(pair[0]) <= self._max_rank for name, pair in matrices.items())
        applied, merged = (matrices, {}) if fits and not merges else ({}, matrices)
        if not weights and (merged or not self._holds_the_base):
            weights = self._model
        if not (self.request or merged):
            yield partial(self._load, weights, None, None)
            return
        with tempfile.TemporaryDirectory(prefix="areal-bus-adapter-") as home:
            to_merge = await in_thread(self._write, Path(home, "merged"), merged) if merged else None
            to_apply = None
            if self.request:
                to_apply = await in_thread(self._write, Path(home, "applied"), self._zeros | applied)
            yield partial(self._load, weights, to_merge, to_apply)

    def _write(self, folder: Path, matrices: Matrices) -> str:
        transposed = any(is_transposed(self._empty.get_submodule(name)) for name in matrices)
        write_matrices(folder, matrices, fan_in_fan_out=transposed)
        return str(folder)

    async def _load(self, weights: Path | None, to_merge: str | None, to_apply: str | None) -> None:
        if weights:
            await self._llm.collective_rpc("swap_weights", args=(str(weights), *filter(None, [to_merge])))
            self._holds_the_base = weights == self._model and not to_merge
        if to_merge and (changed := [path for path, was in self._stamps.items() if stamp(path) != was]):
            raise EndsTheRun(
                f"{changed[0]} has changed since the run began. Put the run's model back, and resume."
            )
        if to_apply:
            await self._llm.add_lora(LoRARequest(_NAME, _ID, to_apply, load_inplace=True))


def _obstacle(layers: Layers, text_layers: Layers, max_rank: int) -> str | None:
    if len(text_layers) < len(layers):
        return "images.train_tower adapts a tower too"
    if "kv_b_proj" in kinds(layers):
        return "its latent attention does not apply an adapter on kv_b_proj. Leave that out of lora.targets"
    return "lora.rank is above the highest that it takes" if layers and not max_rank else None
