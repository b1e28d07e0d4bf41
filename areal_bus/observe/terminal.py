"""The console and the colours that all live views share."""

import sys

from rich.console import Console

from areal_bus.system.escapes import unescaped

ROLE_COLOURS = {
    "controller": "blue",
    "generator": "cyan",
    "reward": "yellow",
    "trainer": "magenta",
    "teacher": "green",
}


def console(stderr: bool = False) -> Console:
    """A console that treats no text as markup, and respects NO_COLOR. Give it only `printable` text."""
    file = unescaped(sys.stderr if stderr else sys.stdout)
    return Console(file=file, stderr=stderr, markup=False, highlight=False, emoji=False)
