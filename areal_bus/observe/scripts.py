"""A bash script, made safe to show."""

import os
import re

from areal_bus.system.escapes import escaped, printable

_PIECE = re.compile(r"""(?<!\S)#[^\n]*|'[^']*'|"(?:\\.|[^"\\])*"|\\.|.""", re.DOTALL)


def printable_script(script: str) -> str:
    """The same script, with bash's own $'\\x1b' for each character that could control a terminal.

    sbatch reads no such escape, so an #SBATCH line that needs one becomes a comment that says so.
    """
    return _PIECE.sub(lambda match: _printable_piece(match[0]), script)


def _printable_piece(piece: str) -> str:
    if (shown := printable(piece)) == piece:
        return piece
    if piece.startswith("#SBATCH "):
        option = printable_script(piece.removeprefix("#SBATCH "))
        return f"# A script cannot show this option, so give it on sbatch's command line: {option}"
    if piece.startswith("#"):
        return shown
    quote = piece[0] if piece[0] in "'\"" else ""
    return escaped(piece.removeprefix("\\"), lambda char: quote + _in_bash(char) + quote)


def _in_bash(char: str) -> str:
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(char)) + "'"
