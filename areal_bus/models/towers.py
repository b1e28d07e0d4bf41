"""A multimodal model's towers: all that is not its text decoder or head, such as a vision encoder."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

_ABSENT = "areal_absent_towers"


def towers(pretrained: Any) -> dict[str, nn.Module]:
    """The outermost modules with weights that no text passes through, by name. A text model has none."""
    return {name: part for name, part in _tower_parts(pretrained) if isinstance(part, nn.Module)}


def tower_parameters(pretrained: Any) -> dict[str, nn.Parameter]:
    """Those of `towers`, and any that lies loose beside them, such as the embedding of a line of tiles."""
    parts = tuple(f"{name}." for name, _ in _tower_parts(pretrained))
    return {name: weight for name, weight in pretrained.named_parameters() if f"{name}.".startswith(parts)}


def outside_towers(pretrained: Any, tensors: Collection[str]) -> list[str]:
    parts = tuple(f"{name}." for name, _ in _tower_parts(pretrained))
    return [name for name in tensors if not f"{name}.".startswith(parts)]


def remove_incomplete_towers(pretrained: Any, missing: Collection[str]) -> None:
    """So that nothing runs, trains or publishes the tensors that transformers made up for them."""
    absent = [
        name
        for name, _ in _tower_parts(pretrained)
        if any(f"{tensor}.".startswith(f"{name}.") for tensor in missing)
    ]
    for name in absent:
        parent, _, child = name.rpartition(".")
        setattr(pretrained.get_submodule(parent), child, None)
    note_absent_towers(pretrained, absent)


def note_absent_towers(pretrained: Any, names: list[str]) -> None:
    setattr(pretrained, _ABSENT, names)


def why_no_images(pretrained: Any) -> str | None:
    """None if the loaded model can read images."""
    if absent := [name for name in getattr(pretrained, _ABSENT, ()) if "audio" not in name]:
        return f"its checkpoint lacks tensors of {absent[0]}, which reads them"
    if "pixel_values" not in inspect.signature(pretrained.forward).parameters or not towers(pretrained):
        return f"a {type(pretrained).__name__} reads only text"
    return None


def _tower_parts(pretrained: Any) -> list[tuple[str, nn.Module | nn.Parameter]]:
    if pretrained.config.get_text_config() is pretrained.config:
        return []
    text = (pretrained.get_decoder(), pretrained.get_input_embeddings(), pretrained.get_output_embeddings())

    def beside_text(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
        if module in text:
            return
        yield from module.named_parameters(prefix.removesuffix("."), recurse=False)
        for name, child in module.named_children():
            if any(inner in text for inner in child.modules()):
                yield from beside_text(child, f"{prefix}{name}.")
            elif next(child.parameters(), None) is not None:
                yield prefix + name, child

    return list(beside_text(pretrained, ""))
