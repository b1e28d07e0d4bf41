"""Imported by vLLM's worker processes, before they build the model, when they run with vLLM's LoRA."""

from typing import Any

from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from areal_bus.engines.vllm_worker import WorkerExtension


class AdapterWorkerExtension(WorkerExtension):
    def swap_weights(self: Any, folder: str, adapter: str | None = None) -> None:
        """Some models' loaders look weights up by name, and LoRA's layers put one more part into that."""
        model = self.get_model()
        modules = model.named_modules(remove_duplicate=False)
        wrappers = {name: module for name, module in modules if isinstance(module, BaseLayerWithLoRA)}
        try:
            for name, wrapper in wrappers.items():
                model.set_submodule(name, wrapper.base_layer)
            super().swap_weights(folder, adapter)
        finally:
            for name, wrapper in wrappers.items():
                model.set_submodule(name, wrapper)


def _keep_the_experts_kernel() -> None:
    """vLLM would choose one that can adapt routed experts. We adapt none, and a CPU has no such kernel."""
    finish = FusedMoEConfig.__post_init__

    def finish_without_lora(config: Any) -> None:
        config.is_lora_enabled = False
        finish(config)

    FusedMoEConfig.__post_init__ = finish_without_lora


_keep_the_experts_kernel()
