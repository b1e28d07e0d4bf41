"""The kernels of `fla` and `causal_conv1d` for gated delta nets, on CUDA, if they are installed."""

import importlib
import importlib.util
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import structlog
import torch
import torch.nn.functional as F
from torch import Tensor

from areal_bus.models import self_check
from areal_bus.models.delta_rule import Convolution, DeltaInputs, Sequences
from areal_bus.models.recurrence import NO_TOKEN, Kernels, TreeRecurrence

log = structlog.get_logger()
_FLA = "fla.ops.gated_delta_rule"
# Segments of one token and of several chunks, a fork of a fork, and a second tree.
_TRIAL_LENGTHS, _TRIAL_PREVIOUS = (150, 3, 70, 1, 40, 5), (NO_TOKEN, 99, 99, 160, NO_TOKEN, 224)


class LayerShape(NamedTuple):
    channels: int
    width: int
    has_bias: bool
    activation: str | None
    state: tuple[int, int, int]  # heads, key size and value size


def has_fast_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Not in fp32, which Triton would multiply with 10 bits of precision."""
    return device.type == "cuda" and dtype == torch.bfloat16


def choose_kernels(
    shapes: Collection[LayerShape], device: torch.device, dtype: torch.dtype
) -> tuple[Kernels, list[str]]:
    """Each fast kernel that agrees with the plain one in fp32, and their names."""
    kernels, names = Kernels(), list[str]()
    if not has_fast_kernels(device, dtype):
        return kernels, names
    if not importlib.util.find_spec("fla"):
        log.warning("linear attention runs in plain torch, which is slow on a GPU. Install fla-core.")
    for name, package, trial, fast in (
        ("fla's chunked delta rule", "fla", _scan_trial, {"scan": _scan}),
        ("fla's recurrent delta rule", "fla", _step_trial, {"step": _step}),
        ("causal-conv1d", "causal_conv1d", _convolution_trial, {"convolve": _convolve}),
    ):
        if importlib.util.find_spec(package):
            candidate = kernels._replace(**fast)
            run = partial(trial, shapes, device)
            expected = run(torch.float32, Kernels())
            if self_check.agrees(name, partial(run, dtype, candidate), expected, self_check.tolerance(dtype)):
                kernels = candidate
                names.append(name)
    return kernels, names


def _scan(inputs: DeltaInputs, sequences: Sequences, states_BHKV: Tensor | None) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, beta = (tensor[None] for tensor in inputs)
    outputs, last_states_BHKV = importlib.import_module(_FLA).chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=beta,
        initial_state=states_BHKV,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=sequences.starts,
    )
    return outputs.squeeze(0), last_states_BHKV


def _step(inputs: DeltaInputs, states_THKV: Tensor) -> Tensor:
    query, key, value, log_decay, beta = (tensor[:, None] for tensor in inputs)
    outputs, next_states_THKV = importlib.import_module(_FLA).fused_recurrent_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=beta,
        initial_state=states_THKV,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    states_THKV.copy_(next_states_THKV)
    outputs_THV: Tensor = outputs.squeeze(1)
    return outputs_THV


def _convolve(inputs_BLC: Tensor, convolution: Convolution) -> Tensor:
    weight_CW, bias_C, activation = convolution
    outputs_BCL: Tensor = importlib.import_module("causal_conv1d").causal_conv1d_fn(
        inputs_BLC.mT, weight_CW, bias_C, activation=activation
    )
    return outputs_BCL.mT[:, convolution.tail :]


@torch.enable_grad()
def _convolution_trial(
    shapes: Collection[LayerShape], device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> self_check.Results:
    tree, results = TreeRecurrence(_TRIAL_LENGTHS, _TRIAL_PREVIOUS, device), list[Tensor]()
    for channels, width, has_bias, activation, _ in shapes:
        sizes = [(sum(_TRIAL_LENGTHS), channels), (channels, width), *([(channels,)] if has_bias else [])]
        inputs_TC, weight_CW, *bias = leaves = self_check.random_tensors(sizes, device, dtype)
        convolution = Convolution(weight_CW, bias[0] if bias else None, activation)
        results += self_check.with_gradients(tree.convolve(inputs_TC, convolution, kernels), leaves)
    return results


@torch.enable_grad()
def _scan_trial(
    shapes: Collection[LayerShape], device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> self_check.Results:
    tree, results = TreeRecurrence(_TRIAL_LENGTHS, _TRIAL_PREVIOUS, device), list[Tensor]()
    for shape in shapes:
        inputs = _random_inputs(sum(_TRIAL_LENGTHS), shape, device, dtype)
        results += self_check.with_gradients(tree.scan(inputs, kernels), inputs)
    return results


@torch.no_grad()
def _step_trial(
    shapes: Collection[LayerShape], device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> self_check.Results:
    results = []
    for shape in shapes:
        (states_THKV,) = self_check.random_tensors([(3, *shape.state)], device, torch.float32, seed=2)
        states_THKV = states_THKV / 8  # so that what a token writes is a large part of it
        results += [kernels.step(_random_inputs(3, shape, device, dtype), states_THKV), states_THKV]
    return results


def _random_inputs(tokens: int, shape: LayerShape, device: torch.device, dtype: torch.dtype) -> DeltaInputs:
    """The states decay slowly, so that a wrong first state shows in many tokens."""
    heads, key_size, value_size = shape.state
    sizes = [(tokens, heads, size) for size in (key_size, key_size, value_size, 2)]
    query, key, value, gates = self_check.random_tensors(sizes, device, dtype)
    decay, beta = gates.detach().float().unbind(-1)
    log_decay, beta = -F.softplus(decay - 4), beta.sigmoid().bfloat16().to(dtype)
    return DeltaInputs(query, key, value, log_decay.requires_grad_(), beta.requires_grad_())
