"""Print docs/configuration.md, from the schema: python -m tools.settings_page > docs/configuration.md"""

import json
from collections.abc import Iterator

from areal_bus.config.base import Section
from areal_bus.config.schema import Config

_OPENING = r"""# Configuration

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

## Building on another config

`include` takes a file, a recipe's name, or a list of them. This config is `quickstart` with another learning
rate, and a run folder that is named after it:

```yaml
include: quickstart
output: runs/lr-${train.lr}
train:
  lr: 5e-5
```

- An included file is looked for beside the file that includes it. The paths in its settings start from the
  working folder, like all others.
- A later file in the list wins over an earlier one, the including file wins over them all, and overrides win
  over that. A file that is included twice counts once, where it first appears.
- Sections and mappings, such as `cluster.env`, merge key by key, and `{}` empties such a mapping. Lists and
  `reward.function` are replaced whole.
- `output` is included too, so give each config its own, or build it from references.
- Together the files may hold 1,048,576 characters and 100,000 values. There may be 100 of them.

## Referring to another setting

`${section.key}`, or a top-level name such as `${seed}`, stands for that setting's value after includes and
overrides. With the config above as `sweep.yaml`, `areal-bus train sweep.yaml train.lr=0.00001` trains in
`runs/lr-1e-05`.

- A setting that you left out gives its default, and an `algorithm` setting gives its preset's value.
- A reference that is a whole value keeps its type, so it can stand for a number, a list or `null`.
- References may lead to others, but not in a cycle. They work in overrides and in a mapping from Python too.
- Inside `{...}` or `[...]`, YAML needs quotes: `eval: {max_new_tokens: "${rollout.max_new_tokens}"}`. In a
  shell, use single quotes: `'output=runs/${seed}'`.
- `areal-bus init` prints the values, not the references. To keep them, `include` the file instead.

These stay as typed:

| Text | Example |
|---|---|
| Any other name. One that looks misspelt, or is in `output`, gets a warning. | `${HOME}` |
| All of `cluster.setup`, `cluster.wrap` and `cluster.env` | `setup: echo ${seed}` |
| A value with YAML's tag for text | `system_prompt: !!str "Explain ${seed}"` |
| A run folder's own `config.yaml`, and a `Config` object, which hold resolved values | |

## Text and mappings

| You write | It means |
|---|---|
| `'\boxed{}'`, or `"\\boxed{}"` | `\boxed{}`. Single quotes and `\|` blocks have no escapes. |
| `"\boxed{}"`, `"\frac"`, `"\times"`, `"\neq"` | The LaTeX as typed, where plain YAML would see an escape |
| `"One.\nTwo."` | Two lines. `\r\n`, `\n` and `\t` are escapes unless they start a common LaTeX command. |
| `data.system_prompt='a\nb'` in a shell | A backslash and an `n`. In bash, `$'a\nb'` gives two lines. |
| `1.10` or `2025-01-31`, for a name | That text |
| `{enable_thinking:false}` | An error, because YAML needs a space after the colon |

Mappings keep their order when a config is saved. It matters in `reward.function`, where evaluation counts the
first reward.

Commands read and write UTF-8. Under an ASCII locale, such as `LC_ALL=C`, they turn on Python's UTF-8 mode for
themselves and for the processes that they start.

## Words used below

| Word | Meaning |
|---|---|
| Task | One row of a data set |
| Answer | One attempt by the model at a task. The correct answer is called the *reference*. |
| Group | All the answers sampled for one task |
| Step | Training on one batch of groups. Each step makes a new *version* of the weights. |
| Lag | For a token, the number of steps that finished between sampling it and training on it |
| Worker | A *generator* samples answers, a *reward worker* grades, a *teacher* scores, a *trainer* trains |
| Role | One of those kinds of worker, or the *controller*, which gives them their work |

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
