"""Reloading a folder's weights in one of vLLM's workers.

vLLM reloads by moving every weight to the meta device and recording what each one's loader is given. Its code
for gpt-oss copies stacked experts and attention sinks past the loaders, so a plain reload loses them.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from areal_bus.engines.vllm_merging import with_adapter

_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.((?:gate_up|down)_proj(?:_bias)?)")
Tensors = Iterable[tuple[str, Tensor]]


def reload_folder(worker: Any, folder: str, adapter: str | None = None) -> None:
    """An `adapter` is merged in on the way."""
    config = worker.model_config
    is_gpt_oss = config.hf_text_config.model_type == "gpt_oss" and not config.quantization
    if not (is_gpt_oss or adapter):
        worker.reload_weights(weights_path=folder)
        return
    from vllm.distributed import get_tensor_model_parallel_rank
    from vllm.model_executor.model_loader import get_model_loader

    model, config.model = worker.get_model(), folder
    stored = get_model_loader(worker.load_config).get_all_weights(config, model)
    if adapter:
        stored = with_adapter(stored, Path(adapter), config.dtype)
    if is_gpt_oss:
        sinks = {name: weight for name, weight in model.named_parameters() if name.endswith(".sinks")}
        stored = _for_gpt_oss(stored, sinks, get_tensor_model_parallel_rank())
    worker.reload_weights(weights_iterator=stored)


def _for_gpt_oss(stored: Tensors, sinks: dict[str, Tensor], rank: int) -> Iterator[tuple[str, Tensor]]:
    """Single experts do go through their loader. `sinks` are the live ones, for this rank's heads."""
    for name, tensor in stored:
        if stacked := _STACKED_EXPERTS.fullmatch(name):
            yield from ((f"{stacked[1]}.{index}.{stacked[2]}", expert) for index, expert in enumerate(tensor))
            continue
        if (live := sinks.get(name.replace(".self_attn.", ".attn."))) is not None:
            live.data.copy_(tensor.split(len(live))[rank])
        yield name, tensor
