"""Configs as commented YAML, and as flat mappings to compare or to share."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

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
            yield textwrap.indent(str(type(section).model_fields[name].description), f"{indent}# ")
            yield f"{indent}{name}: {_inline(value)}"


def _inline(value: object) -> str:
    in_a_list = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, width=1 << 20, allow_unicode=True)
    return in_a_list.strip()[1:-1]


def _flattened(section: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section:
        yield from _flattened(value, f"{name}.") if isinstance(value, Section) else [(prefix + name, value)]


def changes(old: Section, new: Section) -> dict[str, tuple[Any, Any]]:
    """Each setting that differs, by its dotted name, with its old and new value."""
    before = dict(_flattened(old))
    return {name: (before[name], value) for name, value in _flattened(new) if before[name] != value}


def shareable(config: Section) -> dict[str, Any]:
    """Each setting by its dotted name, without the cluster section and vLLM's options that hold secrets."""
    settings = {name: value for name, value in _flattened(config) if not name.startswith("cluster.")}
    vllm = {name: value for name, value in settings["generator.vllm"].items() if not _SECRET.search(name)}
    return dict(to_jsonable_python(settings | {"generator.vllm": vllm}))
