"""Multiplying a layer's experts as a group, for any model that uses transformers' experts interface."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from areal_bus.models import self_check
from areal_bus.models.routers import Routers, noted

GROUPED = "grouped experts"
_IMPLEMENTATIONS = {True: "areal_bus_grouped", False: "areal_bus_loop"}
_TRIAL_CHOICES = [[0, 2], [2, 0]] * 9 + [[0, 2]]  # the second of three experts gets no token


def expert_modules(pretrained: nn.Module) -> dict[str, nn.Module]:
    """By name, in order. Each holds all the routed experts of one layer."""
    modules = pretrained.named_modules()
    return {name: part for name, part in modules if {"has_gate", "is_transposed"} <= vars(part).keys()}


def take_over_experts(pretrained: Any) -> Routers:
    """From now on the experts run in transformers' plain loop, until `try_grouped_experts`."""
    modules = expert_modules(pretrained)
    if modules:
        pretrained.set_experts_implementation(_IMPLEMENTATIONS[False])
    return Routers(pretrained, modules)


def try_grouped_experts(pretrained: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """It compares on random experts of the model's shapes, because the real ones may be sharded."""
    by_shape = {
        tuple(weight.shape for weight in module.parameters()): module
        for module in expert_modules(pretrained).values()
    }
    if not by_shape or not all(_agrees(module, device, dtype) for module in by_shape.values()):
        return False
    pretrained.set_experts_implementation(_IMPLEMENTATIONS[True])
    return True


class _InPrecision:
    """The experts, cast for transformers' grouped product, which by itself ignores autocast."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.num_experts, self.is_transposed = module.num_experts, module.is_transposed
        self.has_gate, self.has_bias, self._is_expert_parallel = module.has_gate, module.has_bias, False
        self._apply_gate = self.act_fn = module._apply_gate if module.has_gate else module.act_fn
        first = "gate_up_proj" if module.has_gate else "up_proj"
        self.gate_up_proj = self.up_proj = getattr(module, first).to(dtype)
        self.down_proj = module.down_proj.to(dtype)
        if module.has_bias:  # in fp32, because its gradient is added up one token at a time
            self.gate_up_proj_bias = self.up_proj_bias = getattr(module, f"{first}_bias").float()
            self.down_proj_bias = module.down_proj_bias.float()


def _grouped(module: Any, hidden_TE: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> Tensor:
    device = hidden_TE.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_TE.dtype
    experts: Any = _InPrecision(module, dtype)
    output_TE: Tensor = grouped_mm_experts_forward(experts, hidden_TE.to(dtype), chosen_TK, weights_TK)
    return output_TE.to(hidden_TE.dtype)


def _loop(module: Any, hidden_TE: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> Tensor:
    output_TE: Tensor = type(module).forward.__wrapped__(module, hidden_TE, chosen_TK, weights_TK)
    return output_TE


def _implementation(multiply: Any) -> Any:
    def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        return multiply(module, hidden_states, noted(module, top_k_index), top_k_weights)

    return forward


@torch.inference_mode(False)
@torch.enable_grad()
def _agrees(module: Any, device: torch.device, dtype: torch.dtype) -> bool:
    chosen_TK, trial = torch.tensor(_TRIAL_CHOICES, device=device), copy.copy(module)
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    shapes = {name: (3, *weight.shape[1:]) for name, weight in module.named_parameters(recurse=False)}
    inputs = self_check.random_tensors(
        [(len(chosen_TK), width), chosen_TK.shape, *shapes.values()], device, dtype
    )
    hidden_TE, weights_TK, *experts = inputs
    trial.num_experts, trial._parameters = 3, dict(zip(shapes, experts, strict=True))

    def results(multiply: Any) -> self_check.Results:
        # Scaled so that a gate which clamps its inputs is not saturated.
        return self_check.with_gradients(
            multiply(trial, hidden_TE * width**-0.5, chosen_TK, weights_TK), inputs
        )

    return self_check.agrees(GROUPED, partial(results, _grouped), results(_loop), self_check.tolerance(dtype))


ExpertsInterface.register(_IMPLEMENTATIONS[True], _implementation(_grouped))
ExpertsInterface.register(_IMPLEMENTATIONS[False], _implementation(_loop))
