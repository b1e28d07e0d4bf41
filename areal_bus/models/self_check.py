"""Comparing a fast kernel with the plain way, on the device and in the precision that will use it."""

from collections.abc import Callable, Sequence

import structlog
import torch
from torch import Tensor

log = structlog.get_logger()
Results = Sequence[Tensor]


def tolerance(dtype: torch.dtype, whole_layers: bool = False) -> float:
    """The largest relative error that rounding explains. A wrong kernel's is usually near 1.

    Sharp attention and routers magnify rounding, so whole layers get a wider tolerance than one operation.
    """
    return (1e-3 if dtype == torch.float32 else 0.05) * (5 if whole_layers else 1)


def agrees(kernel: str, fast: Callable[[], Results], expected: Results, limit: float) -> bool:
    """If `fast` fails or gives other results, a warning names the kernel, which the caller must not use."""
    try:
        error = _relative_error(fast(), expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # compilers and kernels raise errors of every kind
        cause = f"{type(failure).__name__}: {failure}".strip()[:500]
        log.warning("a fast kernel fails here, and is not used", kernel=kernel, error=cause)
        return False
    if error <= limit:
        log.debug("a fast kernel agrees with the plain way", kernel=kernel, relative_error=f"{error:.2g}")
        return True
    log.warning(
        "a fast kernel disagrees with the plain way, and is not used",
        kernel=kernel,
        relative_error=f"{error:.2g}",
        limit=limit,
    )
    return False


def with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> Results:
    """An output, and the gradients of a random projection of it that is the same at each call."""
    direction = random_tensors([output.shape], output.device, output.dtype, seed=1)[0]
    with torch.autocast(output.device.type, enabled=False):  # as in training
        gradients = torch.autograd.grad(output, inputs, direction.detach(), materialize_grads=True)
    return [output.detach(), *gradients]


def centred(logits_BV: Tensor) -> Tensor:
    """A trained model's logits share a large offset, which sampling ignores and which would hide errors."""
    return logits_BV - logits_BV.mean(1, keepdim=True)


def random_tensors(
    shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, seed: int = 0
) -> list[Tensor]:
    """Values that bf16 holds exactly, so that they are the same in either precision."""
    generator = torch.Generator(device).manual_seed(seed)
    values = (torch.randn(tuple(shape), generator=generator, device=device).bfloat16() for shape in shapes)
    return [tensor.to(dtype).requires_grad_() for tensor in values]


def _relative_error(found: Results, expected: Results) -> float:
    """The largest relative error of any result, or NaN if one is not finite."""
    errors = [
        (ours.float() - plain.float()).norm() / plain.float().norm().clamp(min=1e-20)
        for ours, plain in zip(found, expected, strict=True)
    ]
    return torch.stack(errors).max().item()
