"""Print docs/configuration.md, from the schema: python -m tools.settings_page > docs/configuration.md"""

import json
from collections.abc import Iterator

from areal_bus.config.base import Section
from areal_bus.config.schema import Config

_OPENING = """# Configuration

<!-- Written by tools/settings_page.py. Change the sentences in areal_bus/config/, and run it again. -->

This page shows how to write a config for your own run, and then lists every setting.

Start from a *recipe*, one of the ready-made configs in `configs/`. These commands save the `quickstart`
recipe with a comment on every setting, check it with two settings changed, and train for five steps. A CPU
is enough.

```sh
areal-bus init quickstart > mine.yaml
areal-bus check mine.yaml output=runs/mine train.steps=5
areal-bus train mine.yaml output=runs/mine train.steps=5
```

A config file needs only `model` and `data.train`, so this is a complete one too:

```yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:word_problems/train
```

- On the command line, `section.key=value` overrides a setting. The value is taken as typed, except that
  `null`, `[lists]` and `{mappings}` are read as YAML.
- Relative paths start from the working folder, not from the config's folder.
- If `mine.yaml` sets no `output`, its run folder is `runs/mine`.
- [Resuming](recovery.md#resuming) says which settings may change during a run.

## Words used below

| Word | Meaning |
|---|---|
| Task | One row of a data set |
| Answer | One attempt by the model at a task. The correct answer is called the *reference*. |
| Group | All the answers sampled for one task |
| Step | Training on one batch of groups. Each step makes a new *version* of the weights. |
| Lag | For a token, the number of steps that finished between sampling it and training on it |
| Worker | A process that samples answers (a *generator*), grades them (a *reward worker*) or trains |
| Role | One of those three kinds of worker, or the *controller*, which gives them their work |

## Top-level settings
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
            default = "`runs/CONFIG_NAME`" if prefix + name == "output" else default  # set by the loader
            meaning = str(field.description).replace("\n", " ")
            yield f"| `{prefix}{name}` | {default} | {meaning} |"
    for name, subsection in inner.items():
        yield f"\n## {name}\n"
        yield from _table(subsection, f"{name}.")


if __name__ == "__main__":
    print(page(), end="")
