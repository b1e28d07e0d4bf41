"""How the tap shows an event."""

import json
import time

from rich.padding import Padding
from rich.text import Text

from areal_bus.events import Summary
from areal_bus.observe.terminal import ROLE_COLOURS, console
from areal_bus.observe.text import one_line, printable

_CLOCK, _EVENT, _PEER = 13, 16, 20  # columns' widths
_MIN_FIELDS_WIDTH = 50  # with less room beside those columns, fields wrap under the event's name
_RED_FIELDS = ("error", "discarded", "dropped")


class Printer:
    def __init__(self, as_json: bool, answers: bool) -> None:
        self._as_json, self._answers = as_json, answers
        self._console = console()

    def show(self, summary: Summary) -> None:
        text = summary.text if self._answers else None
        if self._as_json:
            head = summary.model_dump(include={"time", "event", "source", "target", "groups"})
            print(json.dumps(head | summary.fields | ({} if text is None else {"text": text})), flush=True)
        elif self._console.is_terminal:
            self._console.print(self._wrapped(_head(summary), _fields(summary)), soft_wrap=True)
            if text:
                self._console.print(Padding(Text(printable(text), "italic"), (0, 0, 0, _CLOCK), expand=False))
        else:
            line = _head(summary).plain + " ".join(field.plain for field in _fields(summary))
            indented = [" " * _CLOCK + part for part in printable(text or "").splitlines()]
            print(line.rstrip(), *indented, sep="\n", flush=True)

    def _wrapped(self, head: Text, fields: list[Text]) -> Text:
        width, lines = self._console.width, [head]
        indent = head.cell_len if width - head.cell_len >= _MIN_FIELDS_WIDTH else _CLOCK
        for field in fields:
            if lines[-1].cell_len + field.cell_len > width and lines[-1].cell_len > indent:
                lines.append(Text(" " * indent))
            lines[-1] += field + Text(" ")
        for line in lines:
            line.rstrip()
        return Text("\n").join(lines)


def _head(summary: Summary) -> Text:
    """The controller is at one end of every event, so only the other is named."""
    arrow, peer = ("<", summary.source) if summary.target == "controller" else (">", summary.target)
    role, *rest = one_line(peer).split("-")
    label = f"{arrow} {role}/{rest[-2]}" if len(rest) > 2 else f"{arrow} {one_line(peer)}"
    clock = time.strftime("%H:%M:%S", time.localtime(summary.time)) + f".{int(summary.time % 1 * 1000):03}"
    colour = ROLE_COLOURS.get(role, ROLE_COLOURS["controller"])
    return Text.assemble(
        (clock.ljust(_CLOCK), "dim"),
        (one_line(summary.event).ljust(_EVENT), f"bold {colour}"),
        (label.ljust(_PEER - 1) + " ", colour),
    )


def _fields(summary: Summary) -> list[Text]:
    fields = []
    for name, value in summary.fields.items():
        if value is not None:
            shown = f"{value:.4g}" if isinstance(value, float) else one_line(str(value))
            style = "red" if name in _RED_FIELDS else ""
            fields.append(Text.assemble((f"{one_line(name)}=", "dim"), (shown, style)))
    return fields
