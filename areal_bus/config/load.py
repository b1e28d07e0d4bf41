"""Loading and validating a config: a YAML file or a recipe, with `key=value` overrides."""

import difflib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from areal_bus.config.base import Section
from areal_bus.config.paths import absolute_source
from areal_bus.config.schema import Config
from areal_bus.config.yaml_text import MAX_CHARACTERS, parse_yaml, tidied
from areal_bus.errors import UserError
from areal_bus.store.text import open_text
from areal_bus.users_code import USERS_CODE, absolute_spec

_ALWAYS_TEXT = ("data.system_prompt", "data.prompt_template")
_FREE_FORM = ("generator.vllm.", "data.chat_template_args.")  # settings whose types the schema does not know


def recipes() -> dict[str, Path]:
    folder = Path(str(resources.files("areal_bus_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str | Path | Mapping[str, Any] | Config, overrides: Sequence[str] = ()) -> Config:
    """Load a YAML file, a recipe or a mapping of settings. Relative paths start from the working folder."""
    if not isinstance(source, str | Path | Mapping | Config):
        raise UserError(f"the config is {source!r}. Give a YAML file, a recipe's name or a mapping.")
    is_list = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not is_list or not all(isinstance(item, str) for item in overrides):
        raise UserError('overrides are a list of "key=value", such as ["train.steps=40"].')
    if isinstance(source, str | Path):
        return _with_absolute_paths(read_config(source, overrides))
    given = source.model_dump() if isinstance(source, Config) else dict(source)
    try:
        settings = json.loads(json.dumps(given, default=os.fspath))  # a copy, with its paths as text
    except TypeError:
        raise UserError("settings: each must be text, a path, a number, a list or a mapping.") from None
    return _with_absolute_paths(_validated(settings, overrides, "settings"))


def read_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source) not in recipes():
            raise UserError(f"{source}: no such config file or recipe. Recipes: {', '.join(recipes())}.")
        path = recipes()[str(source)]
    with open_text(path) as file:
        settings = parse_yaml(tidied(file.read(MAX_CHARACTERS + 1)), str(source))
    if not isinstance(settings, dict):
        raise UserError(f"{source}: not a mapping of settings. `areal-bus init quickstart` prints one.")
    # A section whose lines are all commented out reads as null.
    settings = {key: {} if value is None and _is_section(key) else value for key, value in settings.items()}
    settings.setdefault("output", f"runs/{path.stem}")
    return _validated(settings, overrides, str(source))


def default_config(overrides: Sequence[str]) -> Config:
    """The defaults, for commands that run without a config file and may need no model."""
    settings = {"model": "unused", "output": "unused", "data": {"train": "builtin:word_problems/train"}}
    return _with_absolute_paths(_validated(settings, overrides, "settings"))


def _validated(settings: dict[str, Any], overrides: Sequence[str], source: str) -> Config:
    for override in overrides:
        _apply_override(override, settings)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{source}: {_explain(error.errors())}") from None


def setting_names(section: type[Section] = Config) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from (f"{name}.{inner}" for inner in setting_names(field.annotation))


def _is_section(key: str) -> bool:
    return any(name.startswith(f"{key}.") for name in setting_names())


def _apply_override(override: str, settings: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f'"{override}" is not a setting. Write key=value, such as train.steps=40.')
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    # Other text stays as typed, so that a path may hold "#" or ": ". The schema converts numbers.
    is_yaml = text in ("null", "~") or text.startswith(("{", "[")) or key.startswith(_FREE_FORM)
    is_yaml &= key not in _ALWAYS_TEXT or text in ("null", "~")
    is_yaml |= key.startswith("cluster.sbatch.") and text in ("true", "false")
    value = parse_yaml(text, override) if is_yaml else text
    if key == "cluster.env" and isinstance(value, dict):
        value = parse_yaml(f"env: {text}", override)["env"]
    if _is_section(key) and isinstance(value, dict) and isinstance(settings.get(name), dict):
        value = settings[name] | value
    settings[name] = value


def _explain(errors: list[ErrorDetails]) -> str:
    # A misspelt key often causes a missing one too, and is the better clue.
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    parts = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        value = error["input"]
        while isinstance(value, dict) and value:
            inner, value = next(iter(value.items()))
            parts.append(str(inner))
        unknown = ".".join(parts)
        return f'unknown setting "{unknown}". Did you mean "{_nearest(unknown)}"?'
    if not parts or (len(parts) == 1 and _is_section(parts[0]) and error["type"] == "value_error"):
        return error["msg"].removeprefix("Value error, ") + "."
    key = ".".join(parts[:2] if _is_section(parts[0]) else parts[:1])
    if error["type"] == "missing" and len(parts) <= 2:
        return f"{'data.train' if key == 'data' else key} is not set."
    if error["type"] == "model_type":
        return f"{key} is a section of settings, not {error['input']!r}."
    # A setting with several forms has one error for each.
    expectations = [
        other["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        for other in errors
        if other["loc"][:2] == error["loc"][:2]
    ]
    return f"{key} is {error['input']!r}, but {', or '.join(dict.fromkeys(expectations))}."


def _nearest(unknown: str) -> str:
    def similarity(name: str) -> float:
        whole = difflib.SequenceMatcher(None, unknown.lower(), name).ratio()
        last = difflib.SequenceMatcher(None, unknown.lower().split(".")[-1], name.split(".")[-1]).ratio()
        return whole + last

    return max(setting_names(), key=similarity)


def _with_absolute_paths(config: Config) -> Config:
    """Make every path absolute, because workers may start in another folder than the controller."""
    settings = config.model_dump()
    settings["output"] = str(Path(config.output).expanduser().resolve())
    if (model := Path(config.model).expanduser()).exists():
        settings["model"] = str(model.resolve())
    data = settings["data"]
    data["train"] = _map_names(absolute_source, data["train"])
    if isinstance(data["eval"], dict):
        data["eval"] = {name: _map_names(absolute_source, sources) for name, sources in data["eval"].items()}
    elif data["eval"]:
        data["eval"] = _map_names(absolute_source, data["eval"])
    for section, name in USERS_CODE:
        if settings[section][name]:
            settings[section][name] = _map_names(absolute_spec, settings[section][name])
    return Config.model_validate(settings)


def _map_names(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {function(key): weight for key, weight in value.items()}
    return [function(item) for item in value] if isinstance(value, list) else function(value)
