"""Loading a checkpoint with transformers, which by itself fills what is missing with random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_utils import load_state_dict

from areal_bus.errors import UserError
from areal_bus.models.refusals import is_named_as_a_weight, quantised_tensor
from areal_bus.models.source import tensor_shapes, text_config, weight_files
from areal_bus.models.towers import note_absent_towers, outside_towers, remove_incomplete_towers, towers


def load_whole(folder: Path, **options: Any) -> Any:
    """The model in its own class, with every tensor taken from the folder. `options` go to transformers.

    A multimodal model comes without any tower whose tensors are missing, because no text passes through it.
    """
    transformers.logging.disable_progress_bar()
    with _refusing(folder):
        _require_plain_pickles(folder)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        own = auto_class(config)
        model, report = _load(own, folder, options)
        text_only = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), type(model))
        # A text model is sometimes saved by itself, under its own names, beside the multimodal config.
        if text_only is not type(model) and outside_towers(model, report["missing_keys"]):
            absent = list(towers(model))
            del model
            model, report = _load(transformers.AutoModelForCausalLM, folder, options)
            note_absent_towers(model, absent)
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise UserError(
            f"{folder}: {name} has the shape {list(stored)}, and its config.json asks for {list(wanted)}. "
            "Use the config.json that these weights were saved with."
        )
    if missing := sorted(outside_towers(model, report["missing_keys"])):
        others = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
        raise UserError(
            f"{folder}: its weights lack {missing[0]}{others}, which transformers would make up. "
            f"Use a complete checkpoint of a {type(model).__name__}, with its own config.json."
        )
    if report["missing_keys"]:
        remove_incomplete_towers(model, report["missing_keys"])
    return model


def require_loadable(folder: Path) -> None:
    """Raise what `load_whole` would, from the tensors' names and shapes. It reads no weights."""
    load_empty(folder)


def load_empty(folder: Path) -> Any:
    """The model as `load_whole` gives it, on the meta device."""
    return load_whole(folder, device_map="meta")


def auto_class(config: Any) -> Any:
    """The one of transformers' auto classes that builds the whole of a model with this config."""
    has_parts = config.get_text_config() is not config
    if has_parts and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _load(kind: Any, folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    # Mismatched sizes are let through so that the report names them.
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, **options}
    try:
        model, report = kind.from_pretrained(folder, trust_remote_code=False, **options)
    except RuntimeError as error:
        if options.get("device_map") != "meta" or "unable to mmap" not in str(error):
            raise
        # A file that is larger than this machine's memory cannot be mapped, but its header is enough.
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        empty = {name: torch.empty(shape, device="meta") for name, shape in tensor_shapes(folder).items()}
        own = kind._model_mapping[type(config)]
        config = config if isinstance(config, own.config_class) else config.get_text_config()
        model, report = own.from_pretrained(None, config=config, state_dict=empty, **options)
    return model, report


@contextmanager
def _refusing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad config or checkpoint raises errors of every kind
        if isinstance(error, UserError | MemoryError) or "allocate memory" in str(error):
            raise
        raise UserError(f"{folder}: transformers cannot load it: {_explained(error)}") from None


def _explained(error: Exception) -> str:
    cause = " ".join(str(error).strip().splitlines()[:2]).partition("Model type should be")[0].strip()
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which is never run. Use a release that transformers supports."
    if "conversion of the weights" in cause:
        return "tensors that it must join, such as experts, are missing or misshapen. Use a complete copy."
    if "Unrecognized configuration class" in cause:
        return f"it has no causal language model of this kind. Use a text model. ({cause})"
    return cause or type(error).__name__


def _require_plain_pickles(folder: Path) -> None:
    """What refusals.py checks in safetensors files."""
    pickles = [path for path in weight_files(folder) if path.suffix == ".bin"]
    if not pickles or text_config(folder).get("quantization_config"):
        return
    for path in pickles:
        for name, tensor in load_state_dict(path, map_location="meta").items():
            if is_named_as_a_weight(name) and (tensor.itemsize == 1 or not tensor.is_floating_point()):
                raise quantised_tensor(str(folder), name, str(tensor.dtype).removeprefix("torch."))
