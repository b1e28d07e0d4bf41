"""Text from a model, a data set or a grader, made safe to show."""

import unicodedata

_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction marks, lone surrogates and line separators
_HARMLESS = "\n\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str) -> str:
    """Escape every character that could control a terminal, for example as \\x1b."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if char not in _HARMLESS and unicodedata.category(char) in _UNSAFE else char
        for char in text
    )


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
