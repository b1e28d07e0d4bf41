"""Text from a model, a data set or a grader, made safe to show."""

import unicodedata

_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction marks, lone surrogates and line separators
_HARMLESS = "\n\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str) -> str:
    """With each character that could steer a terminal written out, as \\x1b is."""
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1] if each not in _HARMLESS and unicodedata.category(each) in _UNSAFE else each
        for each in text
    )


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
