"""Configs as text: commented for editing, and compared for resuming."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from areal_bus.config.base import Section

_SECRET = re.compile(r"(token|key|secret|password)$")


class _Dumper(yaml.SafeDumper):
    """Keeps text on one line, and quotes text that we would read back as a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if text.isprintable() and not text[:1].isdigit() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def commented(section: Section) -> str:
    return "\n".join(_lines(section, "")).lstrip() + "\n"


def _lines(section: Section, indent: str) -> Iterator[str]:
    for name, value in section.model_dump(mode="json").items():
        inner = getattr(section, name)
        if isinstance(inner, Section):
            yield f"\n{name}:"
            yield from _lines(inner, indent + "  ")
        else:
            yield f"{indent}# {type(section).model_fields[name].description}"
            yield f"{indent}{name}: {_inline(value)}"


def _inline(value: object) -> str:
    in_a_list = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, width=1 << 20, allow_unicode=True)
    return in_a_list.strip()[1:-1]


def changes(old: Section, new: Section) -> dict[str, tuple[Any, Any]]:
    """Each setting that differs, with its old and new value."""
    found: dict[str, tuple[Any, Any]] = {}
    for name in type(new).model_fields:
        before, after = getattr(old, name), getattr(new, name)
        if isinstance(after, Section):
            found |= {f"{name}.{inner}": pair for inner, pair in changes(before, after).items()}
        elif before != after:
            found[name] = (before, after)
    return found


def shareable(config: Section) -> dict[str, Any]:
    """Each setting by its dotted name, but for the cluster's and vLLM's credentials."""
    found: dict[str, Any] = {}
    for name, value in config.model_dump(mode="json", exclude={"cluster"}).items():
        if isinstance(getattr(config, name), Section):
            found |= {f"{name}.{inner}": each for inner, each in value.items()}
        else:
            found[name] = value
    options = found["generator.vllm"].items()
    return found | {"generator.vllm": {name: each for name, each in options if not _SECRET.search(name)}}
