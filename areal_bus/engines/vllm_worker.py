"""Imported by vLLM's worker processes: what they do for the engine, and how they end with the generator."""

import multiprocessing
import os
import threading
from multiprocessing.process import BaseProcess
from typing import Any

from areal_bus.engines.vllm_nucleus import replace_ranks
from areal_bus.engines.vllm_reload import reload_folder


class WorkerExtension:
    """vLLM adds these methods to its worker, whose own they can call."""

    def swap_weights(self: Any, folder: str, adapter: str | None = None) -> None:
        # The CPU's kernel for experts reads a packed layout, but vLLM packs the weights only when it builds
        # the kernel. Without one, the reload builds it again. CUDA graphs would not allow that.
        modules = self.get_model().modules() if self.device_config.device_type == "cpu" else ()
        methods = (getattr(module, "quant_method", None) for module in modules)
        kernels: dict[Any, Any] = {
            method: kernel for method in methods if (kernel := getattr(method, "moe_kernel", None))
        }
        for method in kernels:
            method.moe_kernel = None
        reload_folder(self, folder, adapter)
        for method, kernel in kernels.items():
            if method.moe_kernel is None:  # the reload missed these experts, as the start-up check will say
                method.moe_kernel = kernel

    def report_nucleus_sizes(self) -> None:
        replace_ranks()

    def overwrite_weights(self: Any, value: float) -> None:
        for name, weight in self.get_model().named_parameters():
            # Quantised codes and their scales are left out: no checkpoint of ours holds them.
            is_scale = self.model_config.quantization and "scale" in name
            if weight.is_floating_point() and weight.itemsize > 1 and not is_scale:
                weight.data.fill_(value)


def _exit_after(parent: BaseProcess) -> None:
    """Or a worker would outlive a killed generator, and keep its GPU."""
    parent.join()
    os._exit(1)


if _parent := multiprocessing.parent_process():
    threading.Thread(target=_exit_after, args=(_parent,), daemon=True).start()
