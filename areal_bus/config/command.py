"""The words of `rollout.command`: splitting them, and finding the program and the script that they name."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from areal_bus.errors import UserError
from areal_bus.system.encoding import to_system

SCRATCH_COLUMN = "scratch"  # under which a reward gets the command's scratch folder
_LITERAL = re.compile(r"""\\.|'[^']*'|"(?:[^"\\$`]|\\.)*\"""", re.DOTALL)
_NEEDS_A_SHELL = re.compile(r"[|&;<>$`*\n]|^\w+=")
_SCRIPT = re.compile(r"[^\s=:]+\.(py|[cm]?[jt]s|sh|bash|rb|pl|jl|lua|php|go|jar|R)")


def as_words(command: object) -> object:
    """Split a line as a shell would. What only a shell could run is refused."""
    if not isinstance(command, str):
        return command
    words = shlex.split(command)
    if found := _NEEDS_A_SHELL.search(_LITERAL.sub("-", command.strip())):
        raise ValueError(f"no shell runs it, so {found[0]!r} would have no effect. Write [sh, -c, 'LINE']")
    return words


def require_a_program(words: list[str]) -> list[str]:
    if not words or not words[0]:
        raise ValueError("should start with a program")
    if any("\0" in word for word in words):
        raise ValueError("should not hold a null character")
    return words


def search_path() -> str:
    """PATH as if our own virtual environment were activated, unless the user has activated another."""
    folders, ours = os.get_exec_path(), str(Path(sys.executable).parent)
    if ours not in folders:
        folders.insert(len(folders) if os.environ.get("VIRTUAL_ENV") else 0, ours)
    return os.pathsep.join(folders)


def find_program(command: Sequence[str], folder: Path) -> str:
    """Its path. Raises UserError if there is none."""
    if not folder.is_dir():
        raise UserError(f"rollout.command_folder: {folder}: no such folder on this machine.")
    name = to_system(command[0])
    path = os.pathsep.join(str(folder / entry) for entry in search_path().split(os.pathsep))
    if not (program := shutil.which(folder / name if "/" in name else name, path=path)):
        if not os.path.isfile(folder / name):  # noqa: PTH113, because Path.is_file raises for a long name
            where = f"in {folder}" if "/" in name else "on PATH"
            advice = " Give each word as an item of its own, as in [python, agent.py]." * (" " in name)
            raise UserError(f'rollout.command: there is no program "{name}" {where}.{advice}')
        raise UserError(
            f"rollout.command: {folder / name} cannot be run by that name. Put its interpreter first, as in "
            "[python, agent.py], or make it executable and give its path, as in [./agent]."
        )
    return str(program)


def script_of(command: Sequence[str], folder: Path) -> Path | None:
    """The agent's own file: agent.py in `python -u agent.py`, `uv run agent.py` and `./agent.py`."""
    for word in map(to_system, command):
        if _SCRIPT.fullmatch(word) and (word != command[0] or "/" in word):
            return folder / word
        if word.startswith("-") and word != "-u":  # what follows may be its value, or lie in a container
            break
        if word != command[0] and word not in ("-u", "run"):
            break
    return folder / to_system(command[0]) if command[0].startswith("./") else None
