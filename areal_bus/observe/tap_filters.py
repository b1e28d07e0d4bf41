"""Which events the tap shows."""

import difflib
import re
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import get_args

from areal_bus.bus.codec import EVENT_TYPES
from areal_bus.errors import UserError
from areal_bus.events import Summary
from areal_bus.records import Role

_REPEATED = ("PolicyVersion", "TrainerWaits")
_REMEMBERED_REQUESTS = 100_000


class Filter:
    """Passes an event only if it matches every option that was given."""

    def __init__(self, events: Sequence[str], roles: Sequence[str], group: str | None, quiet: bool) -> None:
        self._events = _parse_names("--event", events, EVENT_TYPES)
        self._roles = _parse_names("--role", roles, get_args(Role))
        self._trace = GroupTrace(group) if group is not None else None
        self._quiet = quiet or group is not None
        self._requests: OrderedDict[tuple[object, ...], None] = OrderedDict()
        self._last_broadcasts: dict[str, object] = {}

    @property
    def is_exhausted(self) -> bool:
        return bool(self._trace and self._trace.has_ended)

    def passes(self, summary: Summary) -> bool:
        if self._trace and not self._trace.includes(summary):
            return False
        if self._quiet and self._is_noise(summary):
            return False
        roles = {name.partition("-")[0] for name in (summary.source, summary.target)}
        return (not self._events or summary.event in self._events) and (
            not self._roles or bool(roles & {"all", *self._roles})
        )

    def _is_noise(self, summary: Summary) -> bool:
        if summary.event in _REPEATED:
            before = self._last_broadcasts.get(summary.event)
            self._last_broadcasts[summary.event] = summary.fields
            return before == summary.fields
        return summary.event in ("Heartbeat", "Ack", "SaveTokens") or self._is_resent(summary)

    def _is_resent(self, summary: Summary) -> bool:
        if not (key := summary.fields.get("key")):
            return False
        if (request := (summary.event, key, summary.source, summary.target)) in self._requests:
            return True
        self._requests[request] = None
        if len(self._requests) > _REMEMBERED_REQUESTS:
            self._requests.popitem(last=False)
        return False


class GroupTrace:
    """Selects the events of one group, through any retries, from its prompt to the step that trains on it."""

    def __init__(self, group: str) -> None:
        if not re.fullmatch(r"next|g\d+(\.\d+)?|e\d+\..+", group):
            raise UserError(f'--group {group}: give a lease such as g12.0, or "next" for the next to start.')
        self.has_ended = False
        self._task = None if group == "next" else _without_attempt(group)
        self._step: object = None

    def includes(self, summary: Summary) -> bool:
        fields = summary.fields
        if self._task is None and summary.event == "Generate" and not fields.get("evaluation"):
            self._task = _without_attempt(str(fields.get("lease")))
        if summary.event == "StepDone":
            self.has_ended = self._step is not None and fields.get("step") == self._step
            return self.has_ended
        if self._task is None or self._task not in map(_without_attempt, summary.groups):
            return False
        if summary.event == "BatchReady":
            self._step = fields.get("step")
            self.has_ended = self._task in map(_without_attempt, str(fields.get("dropped")).split())
        elif summary.event == "GroupDone":
            self.has_ended = bool(fields.get("discarded")) or self._task.startswith("e")
        return True


def _without_attempt(lease: str) -> str:
    """Also of `g12`, and of `g12/3`, which is a host's lease on one answer."""
    return found[0] if (found := re.match(r"g\d+", lease)) else lease.rpartition(".")[0]


def _parse_names(option: str, given: Sequence[str], known: Collection[str]) -> set[str]:
    spellings = {name.lower(): name for name in known}
    names = [name.strip() for text in given for name in text.split(",")]
    for name in names:
        if name.lower() not in spellings:
            nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
            hint = f"Did you mean {spellings[nearest[0]]}?" if nearest else f"Choose from {', '.join(known)}."
            raise UserError(f'{option}: there is no "{name}". {hint}')
    return {spellings[name.lower()] for name in names}
