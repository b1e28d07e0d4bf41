"""What the tap is told about an event: its small fields, and counts in place of tokens and text."""

import time

from areal_bus.bus.events import Event, Generate, GroupDone, StepDone, Summary

_LONGEST_TEXT = 120
_BULKY = {"response", "columns_json", "config_json", "prompt", "output"}


def summarise(event: Event, source: str, target: str) -> Summary:
    fields: dict[str, str | int | float | bool | None] = {}
    for name, value in event:
        if isinstance(value, list):
            fields[name] = len(value)
        elif isinstance(value, int | float):
            fields[name] = value
        elif isinstance(value, str) and name not in _BULKY:
            fields[name] = value[:_LONGEST_TEXT]
    match event:
        case Generate():
            fields["row"] = event.task.row
        case GroupDone():
            rewards = [answer.reward for answer in event.group.answers if answer.reward is not None]
            fields["answers"] = len(event.group.answers)
            fields["tokens"] = sum(answer.ids.size for answer in event.group.answers)
            fields["reward"] = sum(rewards) / len(rewards) if rewards else None
        case StepDone():
            fields |= event.metrics
    return Summary(time=time.time(), event=type(event).__name__, source=source, target=target, fields=fields)
