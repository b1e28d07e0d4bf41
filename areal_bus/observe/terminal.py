"""The console and the colours that all live views share."""

from rich.console import Console

ROLE_COLOURS = {"controller": "blue", "generator": "cyan", "reward": "yellow", "trainer": "magenta"}


def console(stderr: bool = False) -> Console:
    """A console that treats no text as markup, and respects NO_COLOR."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
