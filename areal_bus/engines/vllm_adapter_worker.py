"""Imported by vLLM's worker processes, before they build the model, when they run with vLLM's LoRA."""

from typing import Any

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from areal_bus.engines.vllm_worker import WorkerExtension


class AdapterWorkerExtension(WorkerExtension):
    """It adds nothing. Naming it makes a worker import this module."""


def _keep_the_experts_kernel() -> None:
    """vLLM would choose one that can adapt routed experts. We adapt none, and a CPU has no such kernel."""
    finish = FusedMoEConfig.__post_init__

    def finish_without_lora(config: Any) -> None:
        config.is_lora_enabled = False
        finish(config)

    FusedMoEConfig.__post_init__ = finish_without_lora


_keep_the_experts_kernel()
