"""The real learner at full size, as one of its ranks, on fake CPU tensors that take the GPU's path."""

import importlib.util
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from areal_bus.cli import estimates
from areal_bus.config.schema import Config
from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.health import Health
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.sharding import drop_gathered_weights
from areal_bus.learning.tokens import Tokens
from areal_bus.models.source import context_tokens
from areal_bus.records import Answer
from tools.bench.h100_model.compiler import metered_compiler
from tools.bench.h100_model.meter import PEAK_FLOPS, Meter
from tools.bench.h100_model.recipes import Workload

_CPU = torch.device("cpu")
# Each is replaced if the tree has it, so that other commits can be modelled too.
_AS_ON_A_GPU = {
    "learning.gradients._adds_in_blocks": False,
    "learning.kernels.is_gpu": True,
    "models.flash.has_flash_attention": True,
    "models.flash.has_flash_attention_3": False,
    "models.onednn.is_faster": False,
    "models.onednn.is_faster_for_few_rows": False,
}


def model_trainer(config: Config, shape: dict[str, Any], workloads: Sequence[Workload]) -> dict[str, Any]:
    """Times are in seconds, and memory in bytes of tensors on one rank."""
    meter, train = Meter(shape["vocab_size"]), config.train
    if train.activation_checkpointing is None:
        train = train.model_copy(update={"activation_checkpointing": True})
    config = config.model_copy(update={"dtype": "bfloat16", "train": train})
    with tempfile.TemporaryDirectory() as folder, _fake_gpu(meter, train.ranks):
        model = Path(folder)
        (model / "config.json").write_text(json.dumps(shape))
        learner = Learner(config, model, False, _OneOfMany(0, train.ranks))
        # DTensor works out an operator's sharding once, on fake tensors of full size that must not count.
        learner.optimizer.zero_grad(set_to_none=False)
        parameters = sum(weight.numel() for weight in learner.pretrained.parameters())
        estimate = getattr(estimates, "trainer_bytes", None)
        meter.restart()
        resident = meter.live_bytes
        learner.reserve_memory(context_tokens(config, model))
        return {
            "kernels": getattr(learner, "kernels", None),
            "parameters": parameters,
            "resident_bytes": resident,
            "reserved_bytes": meter.peak_bytes,
            "estimated_bytes": estimate and estimate(config, model, parameters, on_gpu=True),
            "workloads": [_model_workload(learner, config, meter, workload) for workload in workloads],
        }


def _model_workload(learner: Learner, config: Config, meter: Meter, workload: Workload) -> dict[str, Any]:
    prompt, length = np.ones(workload.prompt_tokens, np.int32), workload.answer_tokens
    answer = Answer.of([1] * length, [0.0] * length, [0] * length, 1.0)
    groups = [
        [TrainingAnswer(group, prompt, answer, 1.0)] * workload.answers for group in range(workload.groups)
    ]
    tokens, meter.attended_pairs = Tokens(groups, _CPU), workload.attended_pairs
    meter.restart()
    learner._accumulate([tokens], 1, Health(_CPU), first=True)
    profile, peak_bytes = meter.seconds, meter.peak_bytes
    meter.restart()
    with torch.no_grad():
        learner.forward(tokens)
    drop_gathered_weights(learner.policy)
    train_s, proximal_s = sum(profile.values()), sum(meter.seconds.values())
    # The first minibatch's own forward pass serves as its proximal pass.
    proximal_share = 1 - 1 / config.train.minibatches if config.algorithm.resolved.recomputes else 0
    at_peak_s = _useful_flops(learner.pretrained, workload) / PEAK_FLOPS
    return {
        "micro_batch": str(workload),
        "tokens": workload.tokens,
        "train_s": train_s,
        "proximal_s": proximal_s,
        "share_of_peak": at_peak_s / (train_s + proximal_share * proximal_s),
        "share_of_peak_without_proximal": at_peak_s / train_s,
        "peak_bytes": peak_bytes,
        "profile": {kind: profile[kind] / train_s for kind in sorted(profile, key=lambda k: -profile[k])},
    }


def _useful_flops(model: Any, workload: Workload) -> float:
    """One forward and one backward pass. Nothing that is recomputed counts, nor masked attention."""
    shape = model.config
    looked_up = 0 if shape.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    used = shape.num_experts_per_tok / shape.num_experts if hasattr(shape, "num_experts") else 1
    sizes = (weight.numel() * (used if weight.dim() == 3 else 1) for weight in model.parameters())
    multiplied = sum(sizes) - looked_up
    width = shape.num_attention_heads * model.model.layers[0].self_attn.head_dim
    attention = 12 * shape.num_hidden_layers * width * workload.attended_pairs
    return float(6 * multiplied * workload.tokens + attention)


class _OneOfMany(Ranks):
    def sum(self, values: Sequence[float]) -> list[float]:
        return list(values)


@contextmanager
def _fake_gpu(meter: Meter, ranks: int) -> Iterator[None]:
    resize = torch.UntypedStorage.resize_

    def resize_and_follow(storage: torch.UntypedStorage, size: int) -> None:  # as FSDP frees and gathers
        resize(storage, size)
        meter.follow(storage)

    with ExitStack() as stack:
        for name, answer in _AS_ON_A_GPU.items():
            if _exists(target := f"areal_bus.{name}"):
                stack.enter_context(mock.patch(target, lambda *_, answer=answer: answer))
        if _exists("areal_bus.models.experts._loop"):  # it depends on values, which fake tensors lack
            experts = importlib.import_module("areal_bus.models.experts")
            stack.enter_context(mock.patch.object(experts, "_loop", experts._grouped))
            stack.enter_context(mock.patch.dict(experts._IMPLEMENTATIONS, {False: "areal_bus_grouped"}))
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            mesh = init_device_mesh("cpu", (ranks,))  # it needs real tensors
            stack.enter_context(mock.patch("areal_bus.learning.sharding.init_device_mesh", lambda *_: mesh))
        for context in (
            mock.patch("areal_bus.learning.learner.load_pretrained", _without_weights),
            mock.patch.object(torch.nn.Module, "to", lambda module, *_: module),  # it cannot move fake ones
            mock.patch.object(torch.UntypedStorage, "resize_", resize_and_follow),
            metered_compiler(),
            FakeTensorMode(allow_non_fake_inputs=True),
            meter,
        ):
            stack.enter_context(context)
        yield


def _exists(target: str) -> bool:
    module, _, name = target.rpartition(".")
    return importlib.util.find_spec(module) is not None and hasattr(importlib.import_module(module), name)


def _without_weights(folder: Path, dtype: Any, *_: object) -> Any:
    shape = transformers.AutoConfig.from_pretrained(folder)
    dtype = torch.bfloat16 if dtype == "auto" else dtype
    with mock.patch.object(transformers.PreTrainedModel, "initialize_weights", lambda *_: None):
        return transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype).eval()
