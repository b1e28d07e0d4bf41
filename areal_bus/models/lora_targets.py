"""Choosing the layers that LoRA adapts. It needs no weights."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.models.starting_adapter import starting_adapter
from areal_bus.models.towers import outside_towers

Layers = dict[str, nn.Module]
# vLLM multiplies by these layers' weights without calling them, so it would have to merge each version.
_NOT_APPLIED_BY_VLLM = (".kv_b_proj", ".shared_expert_gate")


def linear_layers(pretrained: Any) -> Layers:
    """All that can be adapted. Some routers derive from `nn.Linear`, but return more than the product."""
    head = pretrained.get_output_embeddings()
    return {
        name: module
        for name, module in pretrained.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
        if "Router" not in type(module).__name__
    }


def features(layer: Any) -> tuple[int, int]:
    """The sizes of its input and its output."""
    return (layer.nx, layer.nf) if is_transposed(layer) else (layer.in_features, layer.out_features)


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's weights have a row for each input."""
    return isinstance(layer, Conv1D)


def has_stacked_experts(pretrained: Any) -> bool:
    return any("expert" in name and weight.dim() == 3 for name, weight in pretrained.named_parameters())


def adapted_layers(pretrained: Any, config: Config, model: Path | None = None) -> Layers:
    """Those that `lora.targets` selects. A target is a layer's name, or the last parts of it."""
    linear, targets = linear_layers(pretrained), config.lora.targets
    allowed = list(linear) if config.images.train_tower else outside_towers(pretrained, linear)
    if not targets and config.lora.publish == "adapter" and not (model and starting_adapter(model)):
        allowed = [name for name in allowed if not name.endswith(_NOT_APPLIED_BY_VLLM)]
    wanted = [targets] if isinstance(targets, str) else targets or ["all-linear"]
    chosen: set[str] = set()
    for target in wanted:
        if not (found := allowed if target == "all-linear" else _named(target, allowed)):
            raise UserError(f"lora.targets: {_why_none(target, pretrained, allowed)}")
        chosen.update(found)
    return {name: layer for name, layer in linear.items() if name in chosen}


def layers_to_try(pretrained: Any, config: Config, model: Path | None = None) -> Layers:
    """For an engine's start-up check: those that text passes through, if the run's versions are adapters."""
    layers = adapted_layers(pretrained, config, model) if config.lora.publish == "adapter" else {}
    return {name: layers[name] for name in outside_towers(pretrained, layers)}


def kinds(layers: Collection[str]) -> list[str]:
    """The last parts of their names, such as q_proj."""
    return list(dict.fromkeys(name.rpartition(".")[2] for name in layers))


def peft_targets(pretrained: Any, layers: Collection[str]) -> list[str]:
    """`target_modules` with which peft selects these layers and no others."""
    modules = [name for name, _ in pretrained.named_modules()]
    selected = {name for kind in kinds(layers) for name in _named(kind, modules)}
    # peft takes gate_proj and the like to stand for the stacked experts too.
    return kinds(layers) if selected == set(layers) and not has_stacked_experts(pretrained) else list(layers)


def _named(target: str, names: Collection[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _why_none(target: str, pretrained: Any, allowed: list[str]) -> str:
    choices = f"Choose from {', '.join(kinds(allowed))}."
    if _named(target, linear_layers(pretrained)):
        return f'"{target}" is only in a tower, which is frozen. Set images.train_tower=true, or remove it.'
    if others := _named(target, [name for name, _ in pretrained.named_modules()]):
        return f"{others[0]} cannot be adapted. Name linear layers other than the head. {choices}"
    experts = " Routed experts are not adapted." if has_stacked_experts(pretrained) else ""
    return f'the model has no linear layer called "{target}".{experts} {choices}'
