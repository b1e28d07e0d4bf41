"""Configs as commented YAML, and as flat mappings to compare or to share."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from areal_bus.config.backslashes import double_quoted
from areal_bus.config.base import Section
from areal_bus.config.data import DataConfig
from areal_bus.config.mix import long_form
from areal_bus.config.references import has_references
from areal_bus.config.yaml_text import TAG

_SECRET = re.compile(r"(token|key|secret|password)$")


class _Dumper(yaml.SafeDumper):
    """Writes text on one line, and so that both plain YAML and our reader give the same text back."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        may_be_a_number = re.match(r"[-+]?\d", text)
        is_plain = text.isprintable() and not may_be_a_number and not has_references(text)
        return self.represent_scalar(f"{TAG}str", text, None if is_plain else '"')

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        tag = "!!str " if has_references(text) else ""
        self.write_indicator(tag + double_quoted(text), True)

    def check_simple_key(self) -> bool:
        # YAML limits a key with no "?" before it to 1,024 characters, and escapes make a key longer.
        assert isinstance(self.event, yaml.ScalarEvent)
        return super().check_simple_key() and len(double_quoted(self.event.value)) < 1000


_Dumper.add_representer(str, _Dumper.represent_text)


def commented(section: Section) -> str:
    return "\n".join(_lines(section, "")).lstrip() + "\n"


def _lines(section: Section, indent: str) -> Iterator[str]:
    for name, value in section.model_dump(mode="json").items():
        inner = getattr(section, name)
        if isinstance(inner, Section):
            yield f"{indent}{name}:" if indent else f"\n{name}:"
            yield from _lines(inner, indent + "  ")
            continue
        yield textwrap.indent(str(type(section).model_fields[name].description), f"{indent}# ")
        if isinstance(section, DataConfig) and name == "train" and isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from (f"{indent}  {_inline(source)}: {_inline(own)}" for source, own in value.items())
        else:
            yield f"{indent}{name}: {_inline(value)}"


def _inline(value: object) -> str:
    in_a_list = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=1 << 30, allow_unicode=True
    )
    return in_a_list.strip()[1:-1]


def _flattened(section: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section:
        if isinstance(value, Section):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def changes(old: Section, new: Section) -> dict[str, tuple[Any, Any]]:
    """Each setting that differs, by its dotted name, with its old and new value."""
    before, after = dict(_flattened(old)), dict(_flattened(new))
    if isinstance(before.get("data.train"), dict) and isinstance(after["data.train"], dict):
        before, after = _by_source(before), _by_source(after)
    unset = "unset"
    return {
        name: (before.get(name, unset), after.get(name, unset))
        for name in after | before
        if _meaning(name, before.get(name, unset)) != _meaning(name, after.get(name, unset))
    }


def _by_source(settings: dict[str, Any]) -> dict[str, Any]:
    """With names such as data.train.math.weight in place of the whole mix."""
    for name, source in settings.pop("data.train").items():
        own = {"weight": 1.0} | long_form(source)
        settings |= {f"data.train.{name}.{key}": value for key, value in own.items()}
    return settings


def _meaning(name: str, value: Any) -> str:
    """Of the mappings, only the rewards' order counts, because evaluation reports the first reward."""
    return json.dumps(value, sort_keys=not name.endswith(("reward.function", ".reward")))


def shareable(config: Section) -> dict[str, Any]:
    """Each setting by its dotted name, without the cluster section and vLLM's options that hold secrets."""
    settings = {name: value for name, value in _flattened(config) if not name.startswith("cluster.")}
    vllm = {name: value for name, value in settings["generator.vllm"].items() if not _SECRET.search(name)}
    return dict(to_jsonable_python(settings | {"generator.vllm": vllm}))
