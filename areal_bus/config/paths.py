"""Making paths absolute, and telling them from names, so that a config means the same in any folder."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from areal_bus import extensions
from areal_bus.config.judge import make_portable
from areal_bus.config.schema import Config
from areal_bus.config.source_configs import typed_sources
from areal_bus.errors import UserError
from areal_bus.system.encoding import from_system, to_system
from areal_bus.users_code import USERS_CODE, absolute_spec

DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}")


def names_a_task_source(source: str) -> bool:
    return source.startswith(tuple(f"{name}:" for name in extensions.names("task source")))


def absolute_source(source: str) -> str:
    """Rename a data source so that a process in another working folder finds it too."""
    if names_a_task_source(source):
        return source
    path = Path(source).expanduser()
    if _HUB_NAME.fullmatch(source) and not DATA_FILE.search(source) and not path.parent.exists():
        return f"hf:{source}"
    return str(path.resolve() if path.is_file() or path.is_dir() else path.absolute())


def with_absolute_paths(config: Config) -> Config:
    """Make every path absolute, because workers may start in another folder than the controller."""
    settings = config.model_dump()
    settings["data"] |= typed_sources(config)
    settings["output"] = _renamed(_absolute_folder, config.output)
    settings["model"] = _renamed(_absolute_model, config.model)
    if config.teacher.model:
        settings["teacher"]["model"] = _renamed(_absolute_model, config.teacher.model)
    data = settings["data"]
    for key in ("train", "eval"):
        if isinstance(data[key], dict):
            data[key] = {name: _portable_source(source) for name, source in data[key].items()}
        elif data[key]:
            data[key] = _renamed(absolute_source, data[key])
    _make_image_folder_absolute(data)
    make_portable(settings["reward"])
    for section, name in USERS_CODE:
        if settings[section][name]:
            settings[section][name] = _renamed(absolute_spec, settings[section][name])
    rollout = settings["rollout"]
    if rollout["command"]:
        rollout["command"] = _renamed(_with_home, rollout["command"])
        rollout["command_folder"] = _renamed(_absolute_folder, rollout["command_folder"] or ".")
    if rollout["scratch_root"]:
        rollout["scratch_root"] = _renamed(_absolute_folder, rollout["scratch_root"])
    return Config.model_validate(settings)


def _portable_source(source: Any) -> Any:
    if not isinstance(source, dict):
        return _renamed(absolute_source, source)
    source["path"] = _renamed(absolute_source, source["path"])
    reward = source.get("reward", {})
    for settings, name in ((source, "workflow"), (reward, "function")):
        if name in settings:
            settings[name] = _renamed(absolute_spec, settings[name])
    _make_image_folder_absolute(source)
    make_portable(reward)
    return source


def _make_image_folder_absolute(settings: dict[str, Any]) -> None:
    if settings.get("image_folder"):
        settings["image_folder"] = _renamed(_absolute_folder, settings["image_folder"])


def _with_home(word: str) -> str:
    return f"{Path.home()}{word[1:]}" if word.startswith("~/") else word


def _absolute_folder(name: str) -> str:
    return str(Path(name).expanduser().resolve())


def _absolute_model(name: str) -> str:
    return _absolute_folder(name) if Path(name).expanduser().exists() else name


def _renamed(rename: Callable[[str], str], value: Any) -> Any:
    """Rename one name, a list of names, or the keys of a mapping from names to weights."""
    if isinstance(value, list):
        return [_renamed(rename, name) for name in value]
    if isinstance(value, dict):
        weights = {_renamed(rename, name): weight for name, weight in value.items()}
        if len(weights) < len(value):
            raise UserError(f"two of {', '.join(value)} are the same function. Give it once.")
        return weights
    try:
        return from_system(rename(to_system(value)))
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{value}: cannot be used as a path: {error}") from None
