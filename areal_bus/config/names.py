"""The settings by their dotted names."""

from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from areal_bus.config.base import Section
from areal_bus.config.schema import Config

# Shell text and variables have a ${...} of their own, so no reference is resolved in these.
FOR_THE_SHELL = ("cluster.setup", "cluster.wrap", "cluster.env")


NAMED_SOURCES = ("data.train", "data.eval")
SOURCE = "data.train.NAME"  # stands for any one source or evaluation set


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{prefix}{name}.")


def _types(annotation: Any) -> set[Any]:
    """The simple types within a type, such as str and float for `dict[str, float]`."""
    if get_origin(annotation) is Annotated:
        return _types(get_args(annotation)[0])
    return {simple for inner in get_args(annotation) for simple in _types(inner)} or {annotation}


_FIELDS = dict(_fields(Config))
SECTIONS = frozenset(name.rpartition(".")[0] for name in _FIELDS if "." in name)
SETTINGS = {name: field for name, field in _FIELDS.items() if name not in SECTIONS}
TEXT_SETTINGS = frozenset(
    name for name, field in SETTINGS.items() if _types(field.annotation) & {str, float, Any} == {str}
) | {*NAMED_SOURCES, SOURCE, f"{SOURCE}.path"}


def setting_names() -> Iterator[str]:
    """The names of the sections and of the settings."""
    return iter(_FIELDS)


def inside(name: str, key: str) -> str:
    """The name for `key` in the mapping called `name`. All that a setting holds goes by its name.

    A source's own settings go by the names of those that they override.
    """
    if name in NAMED_SOURCES:
        return SOURCE
    if name == SOURCE:
        overridden = (f"data.{key}", f"rollout.{key}")
        return "reward" if key == "reward" else next(filter(SETTINGS.get, overridden), f"{SOURCE}.{key}")
    return name if name in SETTINGS else f"{name}.{key}".removeprefix(".")
