"""How the workers spend their time: lately, for a verdict, and all along, for a timeline."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from areal_bus.records import Activity, JsonObject, Role

RECENT_STEPS = 10
_ROWS_PER_AGE = 200  # a row covers this part of the run so far, so their number grows as its logarithm
Seconds = dict[Activity, float]


@dataclass
class _Account:
    role: Role
    total: Mapping[Activity, float]
    until_s: float
    unwritten: Seconds = field(default_factory=dict)


class Usage:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._steps: deque[dict[tuple[Role, str], Seconds]] = deque([{}], maxlen=RECENT_STEPS + 1)
        self._rows: list[JsonObject] = []

    def hear(self, name: str, role: Role, total: Seconds, elapsed_s: float, is_typical: bool) -> None:
        """A pipeline that is filling or draining is not typical, and says nothing about its bottleneck."""
        account = self._accounts.setdefault(name, _Account(role, total, elapsed_s))
        spent = {each: seconds - account.total.get(each, 0) for each, seconds in total.items()}
        account.total, account.until_s = total, elapsed_s
        _add(account.unwritten, spent)
        if is_typical:
            spent.pop("loading", None)
            _add(self._steps[-1].setdefault((role, name), {}), spent)
        if sum(account.unwritten.values()) >= max(1, elapsed_s / _ROWS_PER_AGE):
            self._write(name, account)

    def leave(self, name: str) -> None:
        if account := self._accounts.pop(name, None):
            self._write(name, account)

    @property
    def has_a_whole_step(self) -> bool:
        return len(self._steps) > 1

    def next_step(self) -> None:
        if self._steps[-1]:
            self._steps.append({})

    def take_rows(self) -> list[JsonObject]:
        """Those for activity.jsonl, since the last call."""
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

    def _write(self, name: str, account: _Account) -> None:
        if seconds := {each: round(spent, 3) for each, spent in account.unwritten.items()}:
            until_s = round(account.until_s, 3)
            self._rows.append(
                {"elapsed_s": until_s, "worker": name, "role": account.role, "seconds": seconds}
            )
        account.unwritten = {}


def _add(total: Seconds, more: Seconds) -> None:
    for activity, seconds in more.items():
        if seconds > 0:
            total[activity] = total.get(activity, 0) + seconds


def _shares(seconds: Seconds) -> Seconds:
    return {activity: round(spent / sum(seconds.values()), 3) for activity, spent in seconds.items()}
