"""A model whose weights stay in their files, so that each rank can check it and then read its own shard.

transformers joins a layer's experts into one tensor as it loads them, which copies nearly all of such a
model. Here that tensor is a placeholder, and indexing it reads the experts that are asked for.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from areal_bus.models.experts import expert_modules
from areal_bus.models.loading import load_whole
from areal_bus.models.source import weight_files
from areal_bus.models.stored import converted_tensors

Read = Callable[[slice], Tensor]
Pieces = dict[str, dict[str, Tensor]]  # of one joined tensor: by the pattern that they match, then by name


class _Stored(nn.Parameter):
    """A weight whose own data is a placeholder, or is rounded. `read` gives its rows as they are stored."""

    read: Read

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int) or (isinstance(index, Tensor) and not index.dim()):
            return self.read(slice(int(index), int(index) + 1))[0].to(self.dtype)
        return super().__getitem__(index)


def stored_rows(weight: nn.Parameter, rows: slice) -> Tensor:
    return weight.read(rows) if isinstance(weight, _Stored) else weight.detach()[rows]


def load_mapped(folder: Path) -> Any:
    """As `load_whole`, in the precision that most of the weights are stored in.

    Until it is sharded, only transformers' loop over the experts can run it.
    """
    model = load_whole(folder, device_map="meta")  # which refuses files that should not be opened
    files = (load_state_dict(path) for path in weight_files(folder))
    stored = {name: value for file in files for name, value in file.items() if isinstance(value, Tensor)}
    if (dtype := _commonest_dtype(stored)) != model.dtype:  # the config names another
        model = load_whole(folder, device_map="meta", dtype=dtype)
    _compute_unstored_buffers(model)
    state = model.state_dict(keep_vars=True)
    for name, (converter, pieces) in _converted_experts(model, stored).items():
        if (found := _uncopied(model, name, converter, pieces)) is not None:
            torch.utils.swap_tensors(state[name], found)
            for named in pieces.values():
                for stored_name in named:
                    del stored[stored_name]
    for name, tensor in converted_tensors(model, {name: value.detach for name, value in stored.items()}):
        torch.utils.swap_tensors(state[name], _like(state[name], tensor))  # which keeps tied weights tied
    model.tie_weights(missing_keys=set(), recompute_mapping=False)  # those stored twice, if they are equal
    model.set_experts_implementation("eager")
    return model


def _commonest_dtype(stored: dict[str, Tensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return max(sizes, key=sizes.__getitem__)


def _compute_unstored_buffers(model: Any) -> None:
    """Such as rotary frequencies. The weights are still on the meta device, so none is initialised."""
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, attribute, torch.empty_like(buffer, device="cpu"))
        module._is_hf_initialized = False
    model.initialize_weights()


def _converted_experts(model: Any, stored: dict[str, Tensor]) -> dict[str, tuple[Any, Pieces]]:
    """By its name in memory, each tensor of experts that is stored in another form."""
    steps, state = model._weight_conversions, model.state_dict()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    experts, found = expert_modules(model), dict[str, tuple[Any, Pieces]]()
    for key in sorted(stored, key=dot_natural_key) if experts else ():
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if pattern and name in state and name.rpartition(".")[0] in experts:
            found.setdefault(name, (by_pattern[pattern], defaultdict(dict)))[1][pattern][key] = stored[key]
    return found


def _uncopied(model: Any, name: str, converter: Any, pieces: Pieces) -> Tensor | None:
    """None if the conversion is of another kind than joining experts or transposing them."""
    empty, (first, *others) = model.get_parameter(name), converter.operations
    if len(converter.target_patterns) > 1:
        return None
    if isinstance(first, Transpose) and not others:
        ((tensor,),) = (named.values() for named in pieces.values())
        is_in_order = first.check_dims and tensor.shape == empty.shape
        return _like(empty, tensor if is_in_order else tensor.transpose(first.dim0, first.dim1))
    has_a_piece_an_expert = all(len(named) == len(empty) for named in pieces.values())
    if not (isinstance(first, MergeModulelist) and first.dim == 0 and has_a_piece_an_expert):
        return None
    # NaN, so that code which reads it in any other way cannot go unnoticed.
    placeholder = torch.full((), torch.nan, dtype=empty.dtype).expand(empty.shape)
    return _reading(placeholder, partial(_join, converter, name, pieces, model.config))


def _join(converter: Any, name: str, pieces: Pieces, config: Any, rows: slice) -> Tensor:
    converter = deepcopy(converter)
    for pattern, named in pieces.items():
        for key, tensor in list(named.items())[rows]:
            converter.add_tensor(name, key, pattern, tensor)
    (joined,) = converter.convert(name, config=config).values()
    result: Tensor = joined[0] if isinstance(joined, list) else joined
    return result


def _like(empty: Tensor, tensor: Tensor) -> Tensor:
    if not isinstance(empty, nn.Parameter):
        return tensor.to(empty.dtype, copy=True)
    if tensor.dtype == empty.dtype:
        return nn.Parameter(tensor, empty.requires_grad)
    return _reading(tensor.to(empty.dtype), tensor.__getitem__)


def _reading(data: Tensor, read: Read) -> Tensor:
    weight = _Stored(data)
    weight.read = read
    return weight
