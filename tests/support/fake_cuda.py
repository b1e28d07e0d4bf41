"""The learner on fake CUDA tensors, which have devices, types and shapes but no values.

It runs as a program, because a CPU build of torch needs fake_cuda.cpp loaded before it.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.moe import ExpertsInterface, batched_mm_experts_forward

from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import Ranks
from areal_bus.records import Answer, Group, pack_ids
from tests.support.batches import learner_config

WATCHED = ("mm", "addmm", "varlen_attn", "adam", "allgather", "reduce_scatter")


def steps_on_fake_cuda(folder, model, cases):
    """For each number of ranks and settings: the kernels chosen, and what a step's operators ran on."""
    torch_folder, library = Path(torch.__file__).parent, folder / "fake_cuda.so"
    build = ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_suffix(".cpp"), "-o", library]
    paths = [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib"]
    subprocess.run([*build, *paths, "-lc10", "-ltorch_cpu"], check=True)
    subprocess.run(
        [sys.executable, "-m", __name__, model, json.dumps(cases), folder / "found.json"],
        env=os.environ | {"LD_PRELOAD": str(library)},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    return json.loads((folder / "found.json").read_text())


class Watcher(TorchDispatchMode):
    """A value that is read back is 0 or True, so every start-up comparison passes."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        name = operator._schema.name.split("::")[1]
        if name == "_local_scalar_dense":
            return 0.0 if arguments[0].is_floating_point() else 1
        if any(word in name for word in WATCHED):
            first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
            self.seen.add(f"{name.strip('_')} {first.device.type} {str(first.dtype).removeprefix('torch.')}")
        return operator(*arguments, **(options or {}))


class OneOfMany(Ranks):
    def sum(self, values):
        return list(map(float, values))

    def broadcast(self, values):
        return list(values)


def without_weights(folder, *_):
    shape = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"), mock.patch.object(transformers.PreTrainedModel, "initialize_weights"):
        return transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.float32).eval()


def random_tensors(shapes, device, dtype, seed=0):
    """Fake CUDA has no generator."""
    return [torch.empty(tuple(shape), device=device, dtype=dtype, requires_grad=True) for shape in shapes]


REPLACED = {
    "areal_bus.learning.learner.load_pretrained": without_weights,
    "areal_bus.models.self_check.random_tensors": random_tensors,
    # The plain loop over experts, which start-up compares with, has shapes that depend on values.
    "areal_bus.models.experts._loop": batched_mm_experts_forward,
    "torch.nn.Module.to": lambda module, *_: module,  # it cannot move fake tensors
    "torch.compile": lambda function, **_: function,  # tracing asks the driver for its state
    "torch.backends.cuda.is_flash_attention_available": lambda: True,
    "torch.cuda.get_device_capability": lambda *_: (9, 0),
    "torch.cuda.is_bf16_supported": lambda **_: True,
    "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
    "torch.cuda.current_device": lambda: 0,
    **{
        f"torch.cuda.{name}": getattr(torch.cpu, name)
        for name in ("Stream", "Event", "stream", "current_stream")
    },
}


def step(model, ranks, settings):
    config = learner_config(model, logits_chunk_tokens=16, micro_batch_tokens=64, minibatches=2, **settings)
    answers = [Answer.of([5] * size, [-3.0] * size, [0] * size, size % 2) for size in (20, 1, 7, 12)]
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            mesh = init_device_mesh("cuda", (ranks,))  # it needs real tensors
            stack.enter_context(mock.patch("areal_bus.learning.sharding.init_device_mesh", lambda *_: mesh))
        for target, replacement in REPLACED.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        watcher = stack.enter_context(Watcher())
        learner = Learner(
            config.model_copy(update={"dtype": "auto"}), model, True, OneOfMany(ranks - 1, ranks)
        )
        watcher.seen.clear()
        learner.reserve_memory(32)
        learner.step([Group(raw_prompt_ids=pack_ids([4] * 9), answers=answers)] * 2)
        return learner.kernels, sorted(watcher.seen)


if __name__ == "__main__":
    model, cases, target = sys.argv[1:]
    ExpertsInterface.register("areal_bus_loop", batched_mm_experts_forward)
    Path(target).write_text(json.dumps([step(Path(model), *case) for case in json.loads(cases)]))
    os._exit(0)  # the autograd engine's CUDA thread does not end in order
