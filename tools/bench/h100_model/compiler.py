"""Inductor, with its Triton rules for fusion, writing a call to the meter in place of each kernel.

Everything else in the code that it generates is real, and runs on fake tensors: matrix products, attention,
and the allocating, reusing and freeing of buffers. So no fusion is counted that it does not make.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, pexpr
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tools.bench.h100_model.meter import Meter

# Inductor's own helpers for buffers are written in C++, and would make real tensors.
_HEADER = f"""
from {__name__} import kernel, reinterpret_tensor
empty_strided_cpu = lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype)
"""
_SETTINGS = {
    "cpu_backend": "triton",
    "size_asserts": False,
    "alignment_asserts": False,
    "benchmark_harness": False,
    "fx_graph_cache": False,  # this code must never be taken for the real one, nor the other way round
    "compile_threads": 1,
}


@contextmanager
def metered_compiler() -> Iterator[None]:
    common.init_backend_registration()
    backend = common.DeviceCodegen(_Scheduling, _Wrapper)
    with (
        mock.patch.dict(common.device_codegens, cpu=backend),
        config.patch(_SETTINGS),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        try:
            yield
        finally:
            torch.compiler.reset()


def kernel(moved_bytes: int, sizes: Sequence[int]) -> None:
    (meter,) = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Meter))
    meter.charge_fused_kernel(moved_bytes, sizes)


def reinterpret_tensor(tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int = 0) -> Tensor:
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)


class _Wrapper(PythonWrapperCodegen):
    @staticmethod
    def create(*_: Any, **__: Any) -> "_Wrapper":
        return _Wrapper()  # type: ignore[no-untyped-call]

    def write_header(self) -> None:
        super().write_header()
        self.header.splice(_HEADER)


class _Scheduling(TritonScheduling):
    def codegen_node(self, node: Any) -> None:
        assert self.scheduler
        steps = node.get_nodes()
        names = node.get_operation_names()
        made = {buffer.get_name(): buffer for step in steps for buffer in step.get_outputs()}
        for name, buffer in made.items():
            if self.scheduler.can_buffer_be_removed_through_fusion(name, names):
                V.graph.removed_buffers.add(name)
            else:
                buffer.allocate()
        reads = [read for step in steps for read in step.read_writes.reads if read.name not in made]
        writes = [write for step in steps for write in step.read_writes.writes]
        moved = " + ".join([*_bytes_by_buffer(reads), *_bytes_by_buffer(writes)]) or "0"
        sizes = {int(size) for access in reads + writes for size in _sizes(access) if size.is_number}
        V.graph.wrapper_code.writeline(f"kernel({moved}, {sorted(sizes)})")


def _sizes(access: Any) -> Sequence[Any]:
    return [sympy.sympify(size) for size in V.graph.get_buffer(access.name).get_size()]


def _bytes_by_buffer(accesses: Sequence[Any]) -> Iterator[str]:
    """As in the scheduler's own estimate, one kernel moves no more of a buffer than the buffer holds."""
    touched = defaultdict(set)
    for access in accesses:
        if isinstance(access, MemoryDep) and access.name not in V.graph.removed_buffers:
            touched[access.name].add(access)
    for name, dependencies in touched.items():
        counts = (sympy.prod(dep.size) if dep.is_indirect() else dep.get_numel() for dep in dependencies)
        values, whole = (pexpr(V.graph.sizevars.simplify(n)) for n in (sum(counts), V.graph.get_numel(name)))
        yield f"min({values}, {whole}) * {V.graph.get_dtype(name).itemsize}"
