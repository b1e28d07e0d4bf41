"""From a YAML file or recipe and `key=value` overrides to a checked config."""

import difflib
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from areal_bus.config.schema import Config, Section
from areal_bus.errors import UserError
from areal_bus.store.files import open_text

BUILTIN = "builtin:"
_FREE_FORM = ("generator.vllm.",)  # settings whose types the schema does not know


class _Loader(yaml.SafeLoader):
    """YAML that refuses a key given twice, where PyYAML would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f'"{key.value}" is given twice', key.start_mark)
                seen.add(key.value)
                if key.value == "env" and isinstance(value, yaml.MappingNode):
                    for _, setting in value.value:  # as written: 1.10 is not 1.1, nor is "on" true
                        if isinstance(setting, yaml.ScalarNode):
                            setting.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-6 as text unless it has a decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _whole_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 would read a time limit of 24:00:00 in base 60, and an account 0123 in base 8."""
    return node.value if re.search(r":|^0\d", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)


def recipes() -> dict[str, Path]:
    folder = Path(str(resources.files("areal_bus_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file or a shipped recipe. Relative paths start from the working folder."""
    return _with_absolute_paths(read_config(source, overrides))


def read_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source) not in recipes():
            raise UserError(f"{source}: no such config file or recipe. Recipes: {', '.join(recipes())}.")
        path = recipes()[str(source)]
    with open_text(path) as file:
        settings = _parse(file.read(), str(source))
    if not isinstance(settings, dict):
        raise UserError(f"{source}: not a mapping of settings. `areal-bus init quickstart` prints one.")
    # A section whose lines are all commented out reads as null.
    settings = {key: {} if value is None and _is_section(key) else value for key, value in settings.items()}
    settings.setdefault("output", f"runs/{path.stem}")
    for override in overrides:
        _apply(override, settings)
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


def _parse(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{place}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _apply(override: str, settings: dict[str, Any]) -> None:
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
    is_yaml |= key.startswith("cluster.sbatch.") and text in ("true", "false")
    value = _parse(text, override) if is_yaml else text
    if key == "cluster.env" and isinstance(value, dict):
        value = _parse(f"env: {text}", override)["env"]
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
    if not parts:
        return error["msg"].removeprefix("Value error, ") + "."
    key = ".".join(parts[:2] if _is_section(parts[0]) else parts[:1])
    if error["type"] == "missing" and len(parts) <= 2:
        return f"{'data.train' if key == 'data' else key} is not set."
    if error["type"] == "model_type":
        return f"{key} is a section of settings, not {error['input']!r}."
    # A setting with several forms has one error for each.
    wishes = [
        other["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        for other in errors
        if other["loc"][:2] == error["loc"][:2]
    ]
    return f"{key} is {error['input']!r}, but {', or '.join(dict.fromkeys(wishes))}."


def _nearest(unknown: str) -> str:
    def likeness(name: str) -> float:
        whole = difflib.SequenceMatcher(None, unknown.lower(), name).ratio()
        last = difflib.SequenceMatcher(None, unknown.lower().split(".")[-1], name.split(".")[-1]).ratio()
        return whole + last

    return max(setting_names(), key=likeness)


def _with_absolute_paths(config: Config) -> Config:
    """Workers start in other folders than the controller."""

    def absolute(path: str) -> str:
        return path if path.startswith(BUILTIN) else str(Path(path).expanduser().resolve())

    settings = config.model_dump()
    settings["output"] = absolute(config.output)
    if Path(config.model).expanduser().exists():
        settings["model"] = absolute(config.model)
    settings["data"]["train"] = absolute(config.data.train)
    if isinstance(config.data.eval, str):
        settings["data"]["eval"] = absolute(config.data.eval)
    elif config.data.eval:
        settings["data"]["eval"] = {name: absolute(path) for name, path in config.data.eval.items()}
    file, _, name = config.reward.function.rpartition(":")
    if file.endswith(".py"):
        settings["reward"]["function"] = f"{absolute(file)}:{name}"
    return Config.model_validate(settings)
