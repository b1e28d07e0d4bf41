"""Finding the function that `reward.function` names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from areal_bus.errors import UserError, describe
from areal_bus.store.files import digest

RewardFunction = Callable[..., object]
BUILT_IN = {"math": ("areal_bus.rewards.math", "math_reward")}


def reward_fingerprint(spec: str) -> str:
    """Lets a worker tell that it has the controller's code. Runs none of it."""
    return spec if spec in BUILT_IN else digest(_locate(spec)[0])


def load_reward(spec: str) -> RewardFunction:
    if spec in BUILT_IN:
        module_name, name = BUILT_IN[spec]
        module = importlib.import_module(module_name)
    else:
        path, name = _locate(spec)
        found = importlib.util.spec_from_file_location("users_reward", path)
        assert found and found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        try:
            found.loader.exec_module(module)
        except Exception as error:
            raise UserError(f"{path}: importing it failed with {describe(error)}") from None
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        raise UserError(f'reward.function: {module.__file__} has no function "{name}".')
    return function


def _locate(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f'reward.function is "{spec}", but should be {", ".join(BUILT_IN)} or FILE.py:NAME.')
    if not Path(file).is_file():
        raise UserError(f"reward.function: {file}: no such file.")
    return Path(file), name
