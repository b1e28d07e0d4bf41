"""vLLM's AsyncLLM, with weights swapped under running requests."""

import asyncio
import itertools
import math
import os
import time
from contextlib import aclosing
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import structlog
import torch

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Completion, ModelInput, NotFinite, Sampling, checked_scores
from areal_bus.engines.vllm_core import TiedToGenerator
from areal_bus.engines.vllm_families import family_arguments
from areal_bus.engines.vllm_images import VllmImages
from areal_bus.engines.vllm_nucleus import size_from
from areal_bus.engines.vllm_options import REQUIRED, check_options, check_temperature
from areal_bus.engines.vllm_routes import VllmRoutes
from areal_bus.errors import RunFailed, UserError
from areal_bus.models.adapters import is_adapter
from areal_bus.models.causal import compute_dtype
from areal_bus.models.loading import require_loadable
from areal_bus.models.source import tensor_shapes
from areal_bus.system.devices import ask_torch
from areal_bus.system.threads import in_thread

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # `eval` prints its results on stdout
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # forking would copy our threads' locks

from vllm import AsyncEngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from areal_bus.engines.vllm_adapters import VllmAdapters

log = structlog.get_logger()

_WARNING_INTERVAL_S = 300
_START_UP_BYTES = 1 << 30  # what NCCL and others take before vLLM checks that its share is free
_INITIAL_LABEL = "default"  # what vLLM calls the weights that it started with
# Threads are not pinned, because the trainer shares the cores. The other two settings shorten start-up.
CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class PreemptionWarning:
    """When its KV cache is full, vLLM silently drops a running answer's cache and recomputes it later."""

    def __init__(self, on_gpu: bool) -> None:
        self._memory_setting = "generator.gpu_memory" if on_gpu else "generator.vllm.kv_cache_memory_bytes"
        self._total = 0
        self._quiet_until = 0.0

    def record(self, preemptions: int) -> None:
        self._total += preemptions
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL_S
            log.warning(
                "vLLM's KV cache is full, so it preempts answers and computes them again. "
                f"Lower generator.max_concurrent, or raise {self._memory_setting}.",
                preemptions=self._total,
            )


class VllmEngine:
    def __init__(self, config: Config, model: Path, on_gpu: bool, context: int, *_: object) -> None:
        self.version = 0
        self.sampled_tokens = 0
        self._keeps_cache = config.generator.swap == "keep_cache"
        self._request_ids = itertools.count()
        self._cache_resets = 0
        self._complete_shapes: dict[str, list[int]] | None = None  # of the last folder that was checked
        self._preemptions = PreemptionWarning(on_gpu)
        self._counting: asyncio.Task[object] | None = None  # asks the workers to report nucleus sizes
        if not on_gpu:
            if not current_platform.is_cpu():
                raise UserError("this build of vLLM needs a GPU. Give it one, or set generator.engine=torch.")
            os.environ.update(CPU_ENVIRONMENT | dict(os.environ))
        free_share = _free_share_of_gpu() if on_gpu else None
        self._images = VllmImages(config, model, on_gpu)
        self._routes = VllmRoutes(config, model, on_gpu)
        arguments = engine_arguments(config, model, context, free_share, self._images.arguments)
        self._adapters = VllmAdapters(config, model)
        # In this order, so that a vLLM that cannot do both gives up the routes before its LoRA kernels.
        self._llm: AsyncLLM = self._adapters.start(
            lambda more: self._routes.start(lambda given: _start(AsyncEngineArgs(**given)), arguments | more)
        )
        self.adapted_layers, self.merges_adapters = self._adapters.layers, not self._adapters.request
        self.routing_bytes = self._routes.bytes_per_token

    async def load_first_adapter(self) -> None:
        await self._adapters.load_first()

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

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        check_temperature(sampling.temperature)
        if sampling.counts_nucleus:  # only now, so that other runs leave vLLM's sampler as it is
            if not self._counting:
                self._counting = asyncio.create_task(self._llm.collective_rpc("report_nucleus_sizes"))
            await asyncio.shield(self._counting)
        parameters = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # only our stop ids count
            logprobs=0,  # only the sampled token's
            flat_logprobs=True,  # a list of floats, rather than a dict and an object for each token
            detokenize=False,
            routed_experts_prompt_start=len(prompt.ids) if self.routing_bytes else 0,
        )
        earlier_resets = self._cache_resets
        completion, was_stopped = Completion(), False
        if sampling.on_start:
            sampling.on_start(completion)
        async with aclosing(await self._submit(prompt, [], parameters)) as results:
            async for result in results:
                output = result.outputs[0]
                if not was_stopped and (was_stopped := self._take_tokens(output, completion, sampling)):
                    # Unlike closing the stream, this gives a last result, and only that has the versions.
                    await self._llm.abort(result.request_id)
                elif sampling.on_start and not was_stopped:
                    self._add_versions_so_far(result.request_id, completion)
        if not was_stopped and output.finish_reason not in ("stop", "length"):
            raise RunFailed(f"vLLM ended an answer with the reason {output.finish_reason!r}.")
        # A swap that resets the cache preempts every running answer too, which is no sign of a full cache.
        resets = self._cache_resets - earlier_resets
        if result.metrics and result.metrics.num_preemptions > resets:
            self._preemptions.record(result.metrics.num_preemptions - resets)
        versions = [
            _version_of(span.version) for span in output.weight_versions for _ in range(span.start, span.end)
        ]
        completion.versions = versions[: len(completion.ids)]
        if sampling.records_routing:
            self._routes.add(completion, output.routed_experts)
        return completion

    def _add_versions_so_far(self, request: str, completion: Completion) -> None:
        """Only a request's last result has its versions. Until then they are in vLLM's record of it."""
        requests = self._llm.output_processor
        for internal in requests.external_req_ids.get(request, ()):
            starts = requests.request_states[internal].weight_version_starts
            for place in range(len(completion.versions), len(completion.ids)):
                label = next(label for label, start in reversed(starts) if start <= place)
                completion.versions.append(_version_of(label))

    def _take_tokens(self, output: Any, completion: Completion, sampling: Sampling) -> bool:
        """Add the new tokens, which may be several. Returns True if `should_stop` made one the last."""
        flat, known = output.logprobs, len(completion.ids)
        for token, start in zip(output.token_ids[known:], flat.start_indices[known:], strict=True):
            if not math.isfinite(flat.logprobs[start]):  # vLLM would go on to the limit on tokens
                raise NotFinite(self.version)
            completion.ids.append(token)
            completion.logprobs.append(flat.logprobs[start])
            if sampling.counts_nucleus:
                completion.nucleus_sizes.append(size_from(flat.ranks[start]))
            self.sampled_tokens += 1
            if sampling.should_stop and sampling.should_stop(completion.ids):
                return True
        return False

    async def score(self, prompt: ModelInput, ids: list[int]) -> list[float]:
        # vLLM refuses a prompt that fills the context, so the last token is scored as if it were sampled.
        parameters = SamplingParams(
            max_tokens=1, prompt_logprobs=0, logprob_token_ids=ids[-1:], detokenize=False
        )
        (result,) = [part async for part in await self._submit(prompt, ids[:-1], parameters)]
        positions = [*result.prompt_logprobs[len(prompt.ids) :], result.outputs[0].logprobs[0]]
        scores = [logprobs[token].logprob for logprobs, token in zip(positions, ids, strict=True)]
        return checked_scores(scores, self.version)

    async def swap(self, weights: Path, version: int) -> None:
        if not is_adapter(weights):
            await in_thread(self._require_every_tensor, weights)
        async with self._adapters.prepared(weights, self.merges_adapters) as load:
            # Reloading alone would leave the old weights' keys and values in the prefix cache.
            await self._llm.pause_generation(mode="keep", clear_cache=not self._keeps_cache)
            await load()
        await self._llm.update_weight_version(str(version))
        self._cache_resets += not self._keeps_cache
        self.version = version
        await self._llm.resume_generation()

    async def overwrite_weights(self, value: float) -> None:
        await self._llm.collective_rpc("overwrite_weights", args=(value,))

    def _require_every_tensor(self, weights: Path) -> None:
        """vLLM only warns of a missing layer, and leaves a missing part of a fused one uninitialised."""
        if (shapes := tensor_shapes(weights)) != self._complete_shapes:
            require_loadable(weights)
            self._complete_shapes = shapes

    async def _submit(self, prompt: ModelInput, more_ids: list[int], parameters: SamplingParams) -> Any:
        given = await self._images.engine_input(self._llm, prompt, more_ids, self.version)
        name = str(next(self._request_ids))
        return self._llm.generate(given, parameters, name, lora_request=self._adapters.request)


create = VllmEngine


def _version_of(label: str) -> int:
    return 0 if label == _INITIAL_LABEL else int(label)


def _start(arguments: AsyncEngineArgs) -> AsyncLLM:
    # The usage context picks the prefill budget: 8,192 or 16,384 tokens a step on a GPU, rather than 2,048.
    usage = UsageContext.LLM_CLASS
    vllm_config = arguments.create_engine_config(usage)
    parallel = vllm_config.parallel_config
    parallel.worker_extension_cls = TiedToGenerator(parallel.worker_extension_cls)
    return AsyncLLM.from_vllm_config(
        vllm_config,
        usage_context=usage,
        enable_log_requests=arguments.enable_log_requests,
        disable_log_stats=arguments.disable_log_stats,  # the statistics count preemptions, and print nothing
    )


def engine_arguments(
    config: Config,
    model: Path,
    context: int,
    free_share: float | None,
    for_images: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`free_share` is the part of the GPU's memory that is free, or None on a CPU."""
    generator = config.generator
    dtype = compute_dtype(config.dtype, torch.device("cpu" if free_share is None else "cuda"), model)
    defaults: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": context,
        "max_num_seqs": generator.max_concurrent,
        "skip_tokenizer_init": True,
    }
    if free_share is None:
        # On a CPU, vLLM crashes when it splits the prefill of a request that has a seed.
        defaults |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(context, 4096)}
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": 2 << 30}
    else:
        defaults["gpu_memory_utilization"] = free_share * generator.gpu_memory  # vLLM counts from the total
        defaults["tensor_parallel_size"] = generator.tensor_parallel
    if generator.swap == "keep_cache":
        defaults["enable_prefix_caching"] = False  # or new answers would reuse old caches indefinitely
    defaults |= family_arguments(config, model, free_share is not None, defaults["dtype"])
    check_options(generator.vllm, [field.name for field in fields(AsyncEngineArgs)])
    return defaults | (for_images or {}) | generator.vllm | REQUIRED | {"model": str(model)}


def _free_share_of_gpu() -> float:
    # A child process measures it. Its CUDA context is as large as vLLM's will be, and is freed at its exit.
    fullest = "*min(map(torch.cuda.mem_get_info, range(torch.cuda.device_count())))"
    free_bytes, total_bytes = map(int, ask_torch(fullest).split())
    return (free_bytes - _START_UP_BYTES) / total_bytes
