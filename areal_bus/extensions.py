"""The places where a new file is a new feature. A setting names the file, so there is no list to edit."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Literal

Extension = Literal["advantage", "engine", "task source", "workflow"]
# Each folder's __init__.py says what such a file must define.
_FILES: dict[Extension, str] = {
    "advantage": "learning/advantages/*.py",  # algorithm.advantage: NAME
    "engine": "engines/*_engine.py",  # generator.engine: NAME
    "task source": "data/sources/*.py",  # data.train: "NAME:anything"
    "workflow": "rollout/workflows/*.py",  # rollout.workflow: NAME
}


def names(kind: Extension) -> list[str]:
    """Imports nothing, so any layer may check a setting against it."""
    files, suffix = Path(__file__).parent.glob(_FILES[kind]), _FILES[kind].partition("*")[2]
    return sorted(file.name.removesuffix(suffix) for file in files if file.name[0].isalpha())


def load(kind: Extension, name: str) -> ModuleType:
    """Only for the package that holds that kind of file."""
    module = _FILES[kind].replace("*", name).removesuffix(".py").replace("/", ".")
    return importlib.import_module(f"areal_bus.{module}")
