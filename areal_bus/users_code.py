"""Functions that a user names as FILE.py:NAME or module:NAME."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from areal_bus.errors import UserError, describe
from areal_bus.records import Role
from areal_bus.store.files import digest
from areal_bus.users_modules import file_spec, helpers_of, module_file, package_root

# Each setting that may name such a function, and the role that runs it.
USERS_CODE: dict[tuple[str, str], Role] = {
    ("reward", "function"): "reward",
    ("rollout", "workflow"): "generator",
    ("algorithm", "advantage"): "trainer",
    ("algorithm", "loss"): "trainer",
}


def is_users(spec: str) -> bool:
    return ":" in spec


def absolute_spec(spec: str) -> str:
    """Rename a function so that a process in another working folder finds it too."""
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        return f"{Path(place).expanduser().resolve()}:{name}"
    local_file = module_file(Path.cwd(), place.split(".")) if place else None
    return f"{local_file.resolve()}:{name}" if local_file else spec


def files_of(config: BaseModel, role: Role) -> list[Path]:
    """The user's files for this role: those of the config itself, and then any others of a mix's sources."""
    own, *of_sources = (_files_named(one, role) for one in config.source_configs.values())  # type: ignore[attr-defined]
    return [*own, *dict.fromkeys(file for files in of_sources for file in files if file not in own)]


def _files_named(config: BaseModel, role: Role) -> list[Path]:
    """Each that a setting names, and then the helpers that those import."""
    named = []
    for (section, name), runs_in in USERS_CODE.items():
        value = getattr(getattr(config, section), name)
        if value and runs_in == role:
            specs = filter(is_users, [value] if isinstance(value, str) else value)
            named += [_file_of(spec, f"{section}.{name}") for spec in specs]
    sources = dict.fromkeys(named)
    if role == "generator" and (script := config.rollout.command_script):  # type: ignore[attr-defined]
        if not os.path.isfile(script):  # noqa: PTH113, because Path.is_file raises for a name that is too long
            raise UserError(f"rollout.command: {script}: no such file.")
        named.append(script)
        sources |= {script: None} if script.suffix == ".py" else {}
    helpers = dict.fromkeys(helper for file in sources for helper in helpers_of(file))
    return [*named, *(helper for helper in helpers if helper not in named)]


def fingerprint(config: BaseModel, role: Role) -> str:
    """Hash the user's files for this role, without running them, to compare with the controller's."""
    return " ".join(map(digest, files_of(config, role)))


def source_of(spec: str) -> bytes:
    return _file_of(spec, spec).read_bytes()


def load(spec: str, setting: str) -> Callable[..., Any]:
    place, _, name = spec.rpartition(":")
    file = _file_of(spec, setting)
    try:
        module = _import_file(file) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise UserError(f"{file}: importing it failed with {describe(error)}") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise UserError(f'{setting}: {file} has no function "{name}".')
    return function


def load_strictly(spec: str, setting: str) -> Callable[[Any], Any]:
    """Like `load`, but its exceptions become UserErrors, because a restart would only repeat them."""
    function = load(spec, setting)

    def call(argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise UserError(f"{setting}: {place.filename}, line {place.lineno}: {describe(error)}") from None

    return call


def _file_of(spec: str, setting: str) -> Path:
    place = spec.rpartition(":")[0]
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise UserError(f"{setting}: {place}: no such file.")
        return Path(place)
    top, *inner = place.split(".")
    # Only the top-level name is looked up, because a dotted one would import its parents.
    found = importlib.util.find_spec(top) if top.isidentifier() else None
    if found and found.origin and not inner and Path(found.origin).is_file():
        return Path(found.origin)
    for folder in (found.submodule_search_locations if found and inner else None) or ():
        if file := module_file(Path(folder), inner):
            return file
    raise UserError(f'{setting}: no module "{place}" is installed or in the working folder.')


def _import_file(file: Path) -> ModuleType:
    """Import a file, under its package's name if it is in one, so that its relative imports work."""
    root = package_root(file)
    parts = [*file.parent.relative_to(root).parts, *([] if file.stem == "__init__" else [file.stem])]
    sys.path += [path for path in dict.fromkeys((str(root), str(file.parent))) if path not in sys.path]
    if root != file.parent and all(part.isidentifier() for part in parts):
        package = importlib.util.find_spec(parts[0])
        if package and package.origin == str(root / parts[0] / "__init__.py"):
            return importlib.import_module(".".join(parts))
    name = f"users_{digest(file)}"  # its own name may be taken, as math.py's is
    if name not in sys.modules:
        found = file_spec(name, file)
        assert found and found.loader
        sys.modules[name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(sys.modules[name])
    return sys.modules[name]
