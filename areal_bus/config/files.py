"""Finding and reading config files, with the files that they include."""

import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from areal_bus.config.mix import long_form
from areal_bus.config.names import SECTIONS, SOURCE, inside
from areal_bus.config.yaml_text import MAX_CHARACTERS, Verbatim, parse_yaml, require_few_values, tidied
from areal_bus.errors import UserError
from areal_bus.store.folder import RunFolder
from areal_bus.store.text import open_text
from areal_bus.system.encoding import to_system

MAX_FILES = 100


def recipes() -> dict[str, Path]:
    folder = Path(str(resources.files("areal_bus_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str, folder: Path = Path(), includer: Path | None = None) -> Path:
    """The file of that name in `folder`, or else the recipe."""
    try:
        path = folder / Path(to_system(name)).expanduser()
        if path.is_file():
            return path
    except (OSError, RuntimeError) as error:
        raise UserError(f"{name}: cannot be used as a path: {error}") from None
    if name not in recipes():
        place = f"{includer} includes {path}" if includer else name
        raise UserError(f"{place}: no such config file or recipe. Recipes: {', '.join(recipes())}.")
    return recipes()[name]


class ConfigReader:
    """Merges a config with all that it includes. The limits on size hold for all the files together."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.settings: dict[str, Any] = {}
        self._characters = self._values = 0

    def add_file(self, path: Path, includers: tuple[Path, ...] = ()) -> None:
        real = path.resolve()
        if real in includers:
            cycle = " includes ".join(map(str, (*includers[includers.index(real) :], real)))
            raise UserError(f"the includes form a cycle: {cycle}. Remove one of them.")
        if real in self.files:  # a base that two files share must not undo the first one's changes
            return
        self.files.append(real)
        if len(self.files) > MAX_FILES:
            raise UserError(f"{self.files[0]}: includes more than the limit of {MAX_FILES} files.")
        self.add_settings(self._parse(path), (*includers, real))

    def add_settings(self, settings: dict[str, Any], includers: tuple[Path, ...] = ()) -> None:
        """Add what `settings` includes, and then its own values. It comes from the last of `includers`."""
        file = includers[-1] if includers else None
        included = settings.pop("include", None)
        names = [] if included is None else included if isinstance(included, list) else [included]
        if not all(isinstance(name, str) and name for name in names):
            place = file or "settings"
            raise UserError(f"{place}: include is {included!r}, but should be a file, a recipe or a list.")
        for name in dict.fromkeys(names):
            self.add_file(find_config(name, file.parent if file else Path(), file), includers)
        # A section whose lines are all commented out reads as null.
        settings |= {section: {} for section in SECTIONS & settings.keys() if settings[section] is None}
        if settings:
            self.settings = _merged(self.settings, settings)

    def _parse(self, path: Path) -> dict[str, Any]:
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
        place = f"{self.files[0]}, with what it includes" if len(self.files) > 1 else str(path)
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise UserError(f"{place}: longer than the limit of {MAX_CHARACTERS} characters for a config.")
        is_saved = _is_a_runs_own(path.resolve())
        settings = parse_yaml(tidied(text), str(path), typed=not is_saved)
        if settings is None and len(self.files) > 1:
            return {}
        if not isinstance(settings, dict):
            raise UserError(f"{path}: not a mapping of settings. `areal-bus init quickstart` prints one.")
        self._values += _count(settings)
        require_few_values(self._values, place)
        return dict(map_text(Verbatim, settings)) if is_saved else settings


def _is_a_runs_own(path: Path) -> bool:
    """Whether this is the config in a run folder, or the copy that `areal-bus launch` keeps there."""
    run = RunFolder(path.parent)
    is_for_a_job = re.search(r"/launch/[0-9a-f]{6}$", str(path.parent)) is not None
    return path == run.config and (run.holds_a_run() or is_for_a_job)


def _merged(base: Any, own: Any, name: str = "") -> Any:
    """Mappings merge key by key. Rewards and a source's weights do not, because each is one whole."""
    if name == SOURCE and base and isinstance(own, dict):
        base, own = long_form(base), long_form(own)
    if (
        not isinstance(base, dict)
        or not isinstance(own, dict)
        or name in ("reward.function", f"{SOURCE}.weight")
    ):
        return own
    if not own and name not in SECTIONS:  # the way to clear a mapping
        return own
    return base | {key: _merged(base.get(key), value, inside(name, key)) for key, value in own.items()}


def _count(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count, items))


def map_text(function: Callable[[str], str], value: Any) -> Any:
    """A copy of `value` with `function` applied to each key and each text."""
    if isinstance(value, dict):
        return {map_text(function, key): map_text(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
