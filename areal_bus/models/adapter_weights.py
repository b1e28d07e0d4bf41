"""An adapter's matrices: reading and writing them as peft does, and adding their product to a weight."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from areal_bus.errors import UserError
from areal_bus.models import adapters
from areal_bus.models.lora_targets import features, is_transposed, linear_layers
from areal_bus.models.starting_adapter import starting_adapter

_PREFIX = "base_model.model."
# A layer's name has more or fewer of these on disk, in another class and in another release of transformers.
_WRAPPERS = {"model", "language_model", "vision_model", "transformer"}
_HALF_SPACING = 1 << 15  # bf16 is the upper 16 bits of fp32
_CPU_BLOCK = 1 << 16  # values at a time, which stay in the processor's cache


class LowRank(NamedTuple):
    """What an adapter adds to a layer's weight is `up_OR @ down_RI`. R is its rank."""

    down_RI: Tensor
    up_OR: Tensor


Matrices = dict[str, LowRank]  # by layer


def short_name(layer: str) -> str:
    return ".".join(part for part in layer.split(".") if part not in _WRAPPERS)


def read_matrices(folder: Path) -> Matrices:
    """In fp32, under the names that the adapter gives its layers, with its scale multiplied in."""
    settings, path = adapters.read_settings(folder), adapters.weights_file(folder)
    try:
        assert path
        is_pickle = path.suffix == ".bin"
        stored = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path, backend="pread")
        shapes = {name: list(tensor.shape) for name, tensor in stored.items()}
    except Exception:  # a damaged pickle raises errors of every kind
        raise adapters.damaged(folder) from None
    tensors = {name.removeprefix(_PREFIX): tensor.float() for name, tensor in stored.items()}
    return {
        layer: LowRank(
            tensors[f"{layer}.lora_A.weight"],
            tensors[f"{layer}.lora_B.weight"] * adapters.scale(settings, layer, rank),
        )
        for layer, rank in adapters.layer_ranks(folder, shapes).items()
    }


def matrices_for(pretrained: Any, folder: Path) -> Matrices:
    """As `read_matrices`, under this model's names. Every one must fit a layer."""
    layers, found = linear_layers(pretrained), {}
    names = {short_name(name): name for name in layers}
    for stored, (down_RI, up_OR) in read_matrices(folder).items():
        if not (name := stored if stored in layers else names.get(short_name(stored))):
            raise UserError(
                f"adapter {folder}: it adapts {stored}. Its base has no such linear layer, or that is the "
                f"output head or a routed expert, which cannot be adapted here. {adapters.MERGE_IT}"
            )
        if (sizes := (down_RI.shape[1], len(up_OR))) != features(layers[name]):
            raise UserError(
                f"adapter {folder}: its inputs and outputs for {stored} number {sizes}, and its base's "
                f"{features(layers[name])}. Correct base_model_name_or_path in its {adapters.SETTINGS}."
            )
        found[name] = LowRank(down_RI, up_OR)
    return found


def starting_matrices(pretrained: Any, model: Path) -> Matrices:
    """Empty unless the model that was asked for is an adapter."""
    if not (adapter := starting_adapter(model)):
        return {}
    found = matrices_for(pretrained, adapter)
    if not all(matrix.isfinite().all() for pair in found.values() for matrix in pair):
        raise UserError(f"adapter {adapter}: its weights are not finite. Use another copy.")
    return found


def write_matrices(folder: Path, matrices: Mapping[str, LowRank], **settings: Any) -> None:
    """Lower ranks are padded to the highest. Unless `settings` give a `lora_alpha`, the scale is 1."""
    rank, tensors = max(len(pair.down_RI) for pair in matrices.values()), {}
    for layer, (down_RI, up_OR) in matrices.items():
        missing = rank - len(down_RI)
        for letter, matrix, padding in (("A", down_RI, (0, 0, 0, missing)), ("B", up_OR, (0, missing))):
            padded = torch.nn.functional.pad(matrix.cpu(), padding).contiguous()
            tensors[f"{_PREFIX}{layer}.lora_{letter}.weight"] = padded
    usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "lora_dropout": 0.0}
    usual |= {"inference_mode": True, "r": rank, "lora_alpha": rank, "target_modules": list(matrices)}
    folder.mkdir(exist_ok=True)
    (folder / adapters.SETTINGS).write_text(json.dumps(usual | settings, indent=2) + "\n")
    # save_file would let only this user read it, and would not report a full disk as an OSError.
    (folder / adapters.WEIGHTS[0]).write_bytes(save(tensors, metadata={"format": "pt"}))


@torch.no_grad()
def merged(
    weight: Tensor, pair: LowRank, layer: str, dtype: torch.dtype, transposed: bool, first_row: int = 0
) -> Tensor:
    """The weight plus the update, in fp32, ready to be rounded to `dtype`. It may be only some of the rows.

    Rounding to bf16 would erase any update below half its spacing. So each value first moves to a random
    place among the fp32 values that round to it, and then changes as far on average as the update asks. The
    places depend only on the layer's name: with no update nothing changes, and like updates round alike.
    """
    down_RI, up_OR = (matrix.to(weight.device) for matrix in pair)
    left, right = (down_RI.T, up_OR.T) if transposed else (up_OR, down_RI)
    rows, total = slice(first_row, first_row + len(weight)), weight.to(torch.float32, copy=True)
    if dtype == torch.bfloat16:
        generator = torch.Generator().manual_seed(zlib.crc32(short_name(layer).encode()))
        # A draw for each row and each column. Their sums are as good as one for each value, and far cheaper.
        by_row, by_column = (
            torch.randint(2 * _HALF_SPACING, (size,), generator=generator, dtype=torch.int32).to(total.device)
            for size in (len(left), right.shape[1])
        )
        size = max(_CPU_BLOCK // len(by_column), 1) if total.is_cpu else max(len(total), 1)
        for block, draws in zip(total.split(size), by_row[rows].split(size), strict=True):
            offsets = (draws[:, None] + by_column).bitwise_and_(2 * _HALF_SPACING - 1)
            offsets.sub_(_HALF_SPACING).clamp_(min=1 - _HALF_SPACING)
            bits = block.view(torch.int32)
            offsets.mul_((bits & 0x7FFFFFFF).clamp_(max=1))  # zero stays zero
            if weight.dtype != torch.bfloat16:  # a value that bf16 does not hold needs no noise
                offsets.mul_(block == block.bfloat16())
            bits.add_(offsets)
    return total.addmm_(left[rows], right)


@torch.no_grad()
def merge_starting_adapter(pretrained: Any, model: Path, dtype: torch.dtype) -> None:
    """In place, into weights that are whole or that FSDP has sharded. `dtype` is the run's precision."""
    for name, pair in starting_matrices(pretrained, model).items():
        layer = pretrained.get_submodule(name)
        weight, first_row = layer.weight, 0
        if mesh := getattr(weight, "device_mesh", None):
            weight, first_row = weight.to_local(), mesh.get_local_rank() * -(-len(weight) // mesh.size())
        weight.copy_(merged(weight, pair, name, dtype, is_transposed(layer), first_row))
