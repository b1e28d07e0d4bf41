"""What all live views have in common."""

from rich.console import Console

from areal_bus.records import Role

ROLE_COLOURS: dict[Role, str] = {
    "controller": "blue",
    "generator": "cyan",
    "reward": "yellow",
    "trainer": "magenta",
}


def console(stderr: bool = False) -> Console:
    """It reads nothing in the text as markup, and heeds NO_COLOR."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
