"""Text from a model, a data set or a grader, made safe to show."""

from areal_bus.system.escapes import printable

__all__ = ["duration", "one_line", "printable"]


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
