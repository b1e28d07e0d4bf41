"""How the workers spend their time: recently, to find the bottleneck, and over the run, for the report."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from areal_bus.records import Activity, JsonObject, Role

RECENT_STEPS = 10
_ROWS_PER_AGE = 200  # a row covers this part of the run so far, so their number grows as its logarithm
Seconds = dict[Activity, float]


@dataclass
class _WorkerTime:
    role: Role
    total: Mapping[Activity, float]
    until_s: float
    unwritten: Seconds = field(default_factory=dict)


class Usage:
    def __init__(self) -> None:
        self._by_worker: dict[str, _WorkerTime] = {}
        self._steps: deque[dict[tuple[Role, str], Seconds]] = deque([{}], maxlen=RECENT_STEPS + 1)
        self._rows: list[JsonObject] = []

    def hear(self, name: str, role: Role, total: Seconds, elapsed_s: float, is_typical: bool) -> None:
        """A pipeline that is filling or draining is not typical, and says nothing about its bottleneck."""
        record = self._by_worker.setdefault(name, _WorkerTime(role, total, elapsed_s))
        spent = {activity: seconds - record.total.get(activity, 0) for activity, seconds in total.items()}
        record.total, record.until_s = total, elapsed_s
        _add(record.unwritten, spent)
        if is_typical:
            spent.pop("loading", None)
            _add(self._steps[-1].setdefault((role, name), {}), spent)
        if sum(record.unwritten.values()) >= max(1, elapsed_s / _ROWS_PER_AGE):
            self._write(name, record)

    def leave(self, name: str) -> None:
        if record := self._by_worker.pop(name, None):
            self._write(name, record)

    @property
    def has_a_whole_step(self) -> bool:
        return len(self._steps) > 1

    def next_step(self) -> None:
        if self._steps[-1]:
            self._steps.append({})

    def take_rows(self) -> list[JsonObject]:
        """The new rows for activity.jsonl."""
        rows, self._rows = self._rows, []
        return rows

    def recent_shares(self) -> tuple[dict[Role, Seconds], dict[str, Seconds]]:
        """By role, and by worker."""
        roles: dict[Role, Seconds] = defaultdict(dict)
        workers: dict[str, Seconds] = defaultdict(dict)
        for step in self._steps:
            for (role, name), seconds in step.items():
                _add(roles[role], seconds)
                _add(workers[name], seconds)
        return (
            {role: _shares(seconds) for role, seconds in roles.items() if seconds},
            {name: _shares(seconds) for name, seconds in workers.items() if seconds},
        )

    def _write(self, name: str, record: _WorkerTime) -> None:
        if seconds := {activity: round(spent, 3) for activity, spent in record.unwritten.items()}:
            until_s = round(record.until_s, 3)
            self._rows.append({"elapsed_s": until_s, "worker": name, "role": record.role, "seconds": seconds})
        record.unwritten = {}


def _add(total: Seconds, more: Seconds) -> None:
    for activity, seconds in more.items():
        if seconds > 0:
            total[activity] = total.get(activity, 0) + seconds


def _shares(seconds: Seconds) -> Seconds:
    return {activity: round(spent / sum(seconds.values()), 3) for activity, spent in seconds.items()}
