"""Keeping CPU tensors away from the GPU kernels that transformers takes up whenever they are installed.

A recurrent model's file has reference functions in torch. If `fla`, `causal_conv1d` or `mamba_ssm` can be
imported, transformers calls their kernels instead, wherever the tensors are.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import Tensor, nn

Function = Callable[..., Any]
_references_only = ContextVar("references_only", default=False)


def model_files(model: nn.Module) -> set[ModuleType]:
    """The Python modules in which transformers defines this model's parts."""
    names = {type(part).__module__ for part in model.modules()}
    return {sys.modules[name] for name in names if name.startswith("transformers.models.")}


def use_references_on_the_cpu(model: nn.Module) -> None:
    for file in model_files(model):
        for name, function in list(vars(file).items()):
            if reference := _reference_of(function):
                setattr(file, name, _by_device(function, reference))


@contextmanager
def references_only() -> Iterator[None]:
    """On a GPU too, so that a self-check does not rest on a kernel that nothing has checked."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def _reference_of(function: Any) -> Function | None:
    """The function under transformers' `use_kernel_func_from_hub_with_fallback`, if this is its wrapper."""
    if isinstance(function, nn.Module):  # the `kernels` package wraps it once more
        function = inspect.getclosurevars(function.forward).nonlocals.get("func")
    if inspect.isfunction(function) and "torch_function" in function.__code__.co_freevars:
        return getattr(function, "__wrapped__", None)
    return None


def _by_device(chosen: Function, reference: Function) -> Function:
    accepted = inspect.signature(reference).parameters

    def call(*arguments: Any, **options: Any) -> Any:
        first = next(value for value in (*arguments, *options.values()) if isinstance(value, Tensor))
        if first.is_cuda and not _references_only.get():
            return chosen(*arguments, **options)
        return reference(*arguments, **{name: value for name, value in options.items() if name in accepted})

    return call
