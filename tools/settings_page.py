"""Print docs/configuration.md, from the schema: python -m tools.settings_page > docs/configuration.md"""

import json
from collections.abc import Iterator

from areal_bus.config.base import Section
from areal_bus.config.schema import Config

_OPENING = """# Configuration

<!-- Written by tools/settings_page.py. Change the sentences in areal_bus/config/, and run it again. -->

A config is a YAML file, or the name of a recipe in `configs/`. `areal-bus init RECIPE` prints one with every
setting explained, to save and edit. On a command line, `section.key=value` overrides a setting. The value is
taken as typed, except for `null`, `[lists]` and `{mappings}`, which are YAML. Relative paths start from the
working folder. A file that names no `output` gets its own name under `runs/`.
[Resuming](recovery.md#resuming) says which settings may change during a run.
"""


def page() -> str:
    return "\n".join([_OPENING, *_table(Config)]) + "\n"


def _table(section: type[Section], prefix: str = "") -> Iterator[str]:
    yield from ("| Setting | Default | Meaning |", "|---|---|---|")
    inner = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            inner[name] = field.annotation
        else:
            value = None if field.is_required() else json.dumps(field.get_default(call_default_factory=True))
            default = f"`{value.strip(chr(34)) or value}`" if value else "required"
            yield f"| `{prefix}{name}` | {default} | {field.description} |"
    for name, each in inner.items():
        yield f"\n## {name}\n"
        yield from _table(each, f"{name}.")


if __name__ == "__main__":
    print(page(), end="")
