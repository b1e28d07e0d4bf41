"""Pricing each kernel by the slower of its arithmetic and its memory traffic, and following live bytes."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Frozen, so that figures of different commits can be compared. All but the peak are what kernels achieve.
PEAK_FLOPS = 989e12
PRODUCT_FLOPS = {torch.bfloat16: 650e12, torch.float32: 50e12}
ATTENTION_FLOPS, ATTENTION_BACKWARD_FLOPS = 330e12, 290e12  # FlashAttention 2
BYTES_A_SECOND = 2.6e12
SHORTEST_KERNEL_S = 3e-6

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
_LOOKUPS = {"index_select", "gather", "embedding", "index"}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_record", "lift")
_NOT_COMPUTING = {"c10d", "_c10d_functional", "prim", "profiler"}


class Meter(TorchDispatchMode):
    """A value that is read back is 0 or True, so every start-up comparison passes."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._vocabulary = vocabulary
        self._sizes: dict[int, int] = {}
        self.live_bytes = self.peak_bytes = 0
        self.attended_pairs = 0.0  # of a query and a key, which fake tensors cannot tell
        self.seconds: dict[str, float] = defaultdict(float)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def restart(self) -> None:
        self.peak_bytes, self.seconds = self.live_bytes, defaultdict(float)

    def follow(self, storage: torch.UntypedStorage) -> None:
        key = storage._cdata
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def charge_fused_kernel(self, moved_bytes: int, sizes: Sequence[int]) -> None:
        part = "head" if self._vocabulary in sizes else "layers"
        self._charge(f"{part}, fused", moved_bytes / BYTES_A_SECOND)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        options = options or {}
        name = operator._schema.name.split("::")[1]
        if name == "_local_scalar_dense":
            return 0.0 if arguments[0].is_floating_point() else 1
        result = operator(*arguments, **options)
        outputs = _tensors(result)
        for output in outputs:
            self.follow(output.untyped_storage())
        is_free = operator.is_view or name.startswith(_NO_KERNEL) or operator.namespace in _NOT_COMPUTING
        if outputs and not is_free:
            self._price(name, _tensors((arguments, options | {"out": None})), outputs)
        return result

    def _price(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        seconds = _moved_bytes(name, inputs, outputs) / BYTES_A_SECOND
        part = "head" if any(self._vocabulary in tensor.shape for tensor in inputs + outputs) else "layers"
        if name in _PRODUCTS:
            flops: float = 2 * outputs[0].numel() * inputs[-1].shape[-2]
            self._charge(f"{part}, products", max(seconds, flops / PRODUCT_FLOPS[outputs[0].dtype]))
        elif name == "_grouped_mm":  # a row or a column meets only its own expert
            flops = 2 * inputs[0].shape[-2] * inputs[0].shape[-1] * inputs[1].shape[-1]
            self._charge("experts, products", max(seconds, flops / PRODUCT_FLOPS[outputs[0].dtype]))
        elif "varlen_attn" in name:
            _, heads, head_size = inputs[0].shape
            flops = 4 * heads * head_size * self.attended_pairs
            busy = 2.5 * flops / ATTENTION_BACKWARD_FLOPS if "backward" in name else flops / ATTENTION_FLOPS
            self._charge("attention", max(seconds, busy))
        else:
            self._charge(f"{part}, unfused", seconds)

    def _charge(self, kind: str, seconds: float) -> None:
        self.seconds[kind] += max(seconds, SHORTEST_KERNEL_S)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _moved_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _LOOKUPS:
        inputs = outputs
    elif name == "copy_":
        inputs = inputs[1:]
    elif name.endswith("_like") or name.startswith(("new_", "zero", "fill")):
        inputs = []
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in inputs + outputs)
