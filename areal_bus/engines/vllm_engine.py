"""vLLM's AsyncLLM, with weights swapped under running requests."""

import asyncio
import itertools
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import torch

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Completion, Sampling
from areal_bus.engines.vllm_options import REQUIRED, check_options
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch.devices import ask_torch
from areal_bus.models.causal import compute_dtype

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # forking would copy our threads' locks

from vllm import AsyncEngineArgs, SamplingParams
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

_START_UP_BYTES = 1 << 30  # what NCCL and others take before vLLM checks that its share is free
_INITIAL_LABEL = "default"  # what vLLM calls the weights that it started with
# Unpinned, because the trainer shares the cores; uncompiled and with one process fewer, to start sooner.
CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class VllmEngine:
    def __init__(self, config: Config, model: Path, on_gpu: bool, context: int) -> None:
        self.version = 0
        self.sampled_tokens = 0
        self._keeps_cache = config.generator.swap == "keep_cache"
        self._request_ids = itertools.count()
        if not on_gpu:
            if not current_platform.is_cpu():
                raise UserError("this build of vLLM needs a GPU. Give it one, or set generator.engine=torch.")
            os.environ.update(CPU_ENVIRONMENT | dict(os.environ))
        free_share = _free_share_of_gpu() if on_gpu else None
        self._llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**engine_arguments(config, model, context, free_share))
        )

    @property
    def busy(self) -> bool:
        return bool(self._llm.output_processor.has_unfinished_requests())

    async def run(self) -> NoReturn:
        try:
            while not self._llm.errored:  # noqa: ASYNC110 - vLLM has no event for its own death
                await asyncio.sleep(0.5)
            raise RunFailed("vLLM's engine died. Its own messages are above, or in the generator's log.")
        finally:
            self._llm.shutdown()

    async def generate(self, prompt_ids: list[int], sampling: Sampling) -> Completion:
        parameters = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # only our stop ids count
            logprobs=0,
            detokenize=False,
        )
        counted = 0
        async for result in self._llm.generate(
            tokens_input(prompt_ids), parameters, str(next(self._request_ids))
        ):
            output = result.outputs[0]
            self.sampled_tokens += len(output.token_ids) - counted
            counted = len(output.token_ids)
        if output.finish_reason not in ("stop", "length"):
            raise RunFailed(f"vLLM ended an answer with the reason {output.finish_reason!r}.")
        ids = list(output.token_ids)
        versions = [
            0 if span.version == _INITIAL_LABEL else int(span.version)
            for span in output.weight_versions
            for _ in range(span.start, span.end)
        ]
        return Completion(
            ids, [each[token].logprob for token, each in zip(ids, output.logprobs, strict=True)], versions
        )

    async def swap(self, weights: Path, version: int) -> None:
        # Reloading alone would leave the old weights' keys and values in the prefix cache.
        await self._llm.pause_generation(mode="keep", clear_cache=not self._keeps_cache)
        await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(weights)})
        await self._llm.update_weight_version(str(version))
        await self._llm.resume_generation()
        self.version = version


def engine_arguments(config: Config, model: Path, context: int, free_share: float | None) -> dict[str, Any]:
    """`free_share` is the part of the GPU's memory that is free, or None on a CPU."""
    generator = config.generator
    dtype = compute_dtype(config.dtype, torch.device("cpu" if free_share is None else "cuda"))
    defaults: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": context,
        "max_num_seqs": generator.max_concurrent,
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
    }
    if free_share is None:
        # On a CPU, vLLM crashes when it splits the prefill of a request that has a seed.
        defaults |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(context, 4096)}
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": 2 << 30}
    else:
        defaults["gpu_memory_utilization"] = free_share * generator.gpu_memory  # vLLM counts from the total
        defaults["tensor_parallel_size"] = generator.tensor_parallel
    if generator.swap == "keep_cache":
        defaults["enable_prefix_caching"] = False  # or new answers would get old caches too, without end
    check_options(generator.vllm, [field.name for field in fields(AsyncEngineArgs)])
    return defaults | generator.vllm | REQUIRED | {"model": str(model)}


def _free_share_of_gpu() -> float:
    # Asked of a child, whose CUDA context stands in for vLLM's own and does not stay on the GPU.
    fullest = "*min(map(torch.cuda.mem_get_info, range(torch.cuda.device_count())))"
    free_bytes, total_bytes = map(int, ask_torch(fullest).split())
    return (free_bytes - _START_UP_BYTES) / total_bytes
