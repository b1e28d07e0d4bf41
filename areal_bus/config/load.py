"""Loading a config: the file and its includes, then `key=value` overrides, then references, then checks."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import structlog
from pydantic import ValidationError

from areal_bus.config.files import ConfigReader, find_config, map_text, recipes
from areal_bus.config.mistakes import explain
from areal_bus.config.mix import long_form
from areal_bus.config.names import SECTIONS, SOURCE, inside, setting_names
from areal_bus.config.paths import with_absolute_paths
from areal_bus.config.references import resolved
from areal_bus.config.schema import Config
from areal_bus.config.yaml_text import Verbatim, parse_yaml
from areal_bus.errors import UserError
from areal_bus.store.folder import RunFolder
from areal_bus.system.encoding import from_system

__all__ = ["default_config", "load_config", "read_config", "recipes", "setting_names"]

log = structlog.get_logger()
_PROMPTS = ("data.system_prompt", "data.prompt_template")
# Settings whose types the schema does not know.
_FREE_FORM = ("generator.vllm.", "data.chat_template_args.", "reward.judge.request.")
# What Python and YAML make of \alpha, \boxed, \frac, \vec, \times, \text and \right.
_EATEN_BACKSLASH = re.compile(r"[\a\b\f\v]|\t(imes|ext\{|heta)|\r(ight|ho)")


def load_config(source: str | Path | Mapping[str, Any] | Config, overrides: Sequence[str] = ()) -> Config:
    """Load a YAML file, a recipe or a mapping of settings. Relative paths start from the working folder."""
    if not isinstance(source, str | Path | Mapping | Config):
        raise UserError(f"the config is {source!r}. Give a YAML file, a recipe's name or a mapping.")
    is_list = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not is_list or not all(isinstance(item, str) for item in overrides):
        raise UserError('overrides are a list of "key=value", such as ["train.steps=40"].')
    if isinstance(source, str | Path):
        config = read_config(source, overrides)
    elif isinstance(source, Config):  # its references were resolved when it was made
        config = _validated(map_text(Verbatim, _copied(source.model_dump())), overrides, "settings")
    else:
        reader = ConfigReader()
        reader.add_settings(_copied(source))
        config = _validated(reader.settings, overrides, "settings")
    _warn_of_eaten_backslashes(config)
    return with_absolute_paths(config)


def read_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load a YAML file or a recipe, and leave its paths as they are."""
    path, reader = find_config(str(source)), ConfigReader()
    reader.add_file(path)
    reader.settings.setdefault("output", Verbatim(f"runs/{from_system(path.stem)}"))
    included = ", ".join(file.name for file in reader.files[1:])
    return _validated(reader.settings, overrides, f"{source} (with {included})" if included else str(source))


def default_config(overrides: Sequence[str]) -> Config:
    """The defaults, for commands that run without a config file and may need no model."""
    settings = {"model": "unused", "output": "unused", "data": {"train": "builtin:word_problems/train"}}
    return load_config(settings, overrides)


def _copied(settings: Mapping[str, Any]) -> Any:
    """A copy, with its paths as text."""
    try:
        return map_text(from_system, json.loads(json.dumps(dict(settings), default=os.fspath)))
    except (TypeError, ValueError):
        raise UserError("settings: each must be text, a path, a number, a list or a mapping.") from None


def _validated(settings: dict[str, Any], overrides: Sequence[str], place: str) -> Config:
    for override in overrides:
        _apply_override(from_system(override), settings)
    try:
        config = Config.model_validate(resolved(settings, place))
    except ValidationError as error:
        raise UserError(f"{place}: {explain(error.errors())}") from None
    _warn_of_a_run_left_behind(str(settings["output"]), config.output)
    return config


def _apply_override(override: str, settings: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f'"{override}" is not a setting. Write key=value, such as train.steps=40.')
    *sections, name = key.split(".")
    setting = meant = ""  # `meant` is the key, or for a source's setting the key that it overrides
    for section in sections:
        setting, meant = _step_into(section, setting, meant)
        if setting == SOURCE and settings.get(section):
            settings[section] = long_form(settings[section])
        if not isinstance(settings.get(section), dict):
            if meant == "data.train" and settings.get(section):
                log.warning(
                    f"{key} starts a mix without {settings[section]}. To keep that, give it a name too."
                )
            settings[section] = {}
        settings = settings[section]
    is_in_a_source = setting == SOURCE
    setting, meant = _step_into(name, setting, meant)
    value = parse_yaml(text, override, setting) if _is_yaml(meant, text) else text
    if setting == SOURCE and value is None and name not in settings:
        # No error, since the same command must resume a run from its own config.yaml, which now lacks it.
        log.warning(f"{override} removes nothing. The names there are: {', '.join(settings) or 'none'}.")
    if is_in_a_source and name == "reward":
        value = long_form({name: value})[name]
    if meant in SECTIONS and isinstance(value, dict) and isinstance(settings.get(name), dict):
        value = settings[name] | value
    settings[name] = value


def _step_into(part: str, setting: str, key: str) -> tuple[str, str]:
    inner = inside(setting, part)
    return inner, inner if setting == SOURCE else f"{key}.{part}".removeprefix(".")


def _is_yaml(key: str, text: str) -> bool:
    """Other text stays as typed, so that a path may hold "#" or ": ". The schema converts numbers."""
    if key.startswith("cluster.env."):
        return False
    is_a_flag = key.startswith(("cluster.sbatch.", "cluster.srun.")) and text in ("true", "false")
    if is_a_flag or text in ("null", "~"):
        return True
    return key not in _PROMPTS and (text.startswith(("{", "[")) or key.startswith(_FREE_FORM))


def _warn_of_a_run_left_behind(typed: str, output: str) -> None:
    """An earlier release resolved no references, so its run may be in a folder named as typed."""
    with suppress(OSError, RuntimeError):
        if typed != output and (folder := RunFolder(Path(typed).expanduser())).holds_a_run():
            log.warning(f"output is {output}. To resume the run in {typed}, train with '{folder.config}'.")


def _warn_of_eaten_backslashes(config: Config) -> None:
    """A Python string, or a run folder of an earlier release, may hold what we would have mended in YAML."""
    places = config.data.settings_by_place
    for place, key in product(places, (name.removeprefix("data.") for name in _PROMPTS)):
        name = f"{place}.{key}"
        if found := _EATEN_BACKSLASH.search(str(places[place].get(key))):
            log.warning(
                f"{name} holds the control character {found[0][0]!r}. If LaTeX such as \\boxed was meant, "
                "double its backslash, or use single quotes in YAML and a raw string in Python."
            )
