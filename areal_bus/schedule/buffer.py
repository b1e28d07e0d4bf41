"""Admission and the replay buffer: which groups may start, and which train next.

A group holds a slot from admission until it is released in a batch or is gone. Slots are counted by
version, so no operation's cost grows with the size of the buffer.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

from areal_bus.config.schema import Config, Stragglers


@dataclass(frozen=True)
class Rules:
    steps: int
    batch_size: int
    max_lag: int | None
    stragglers: Stragglers
    size: int
    in_order: bool = False  # batches take the tasks in their order, whichever come back first

    @classmethod
    def of(cls, config: Config) -> Self:
        train, staleness = config.train, config.staleness
        in_order = config.algorithm.resolved.is_supervised  # where lag means nothing
        stragglers = "keep" if in_order else staleness.stragglers
        return cls(train.steps, train.batch_size, staleness.max, stragglers, config.buffer_size, in_order)


@dataclass(frozen=True)
class Slot:
    position: int  # in the order in which the run takes its tasks
    attempt: int
    version: int  # the generator's at admission, and the oldest token's once the group has returned

    @property
    def lease(self) -> str:
        return f"g{self.position}.{self.attempt}"


class Release(NamedTuple):
    step: int
    batch: list[Slot]
    overdue: list[Slot]


class _ByVersion:
    """Slots, oldest version first and then in order of arrival."""

    def __init__(self) -> None:
        self._slots: dict[int, dict[str, Slot]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, slot: Slot) -> None:
        self._slots.setdefault(slot.version, {})[slot.lease] = slot
        self._size += 1

    def remove(self, slot: Slot) -> None:
        del self._slots[slot.version][slot.lease]
        self._size -= 1
        if not self._slots[slot.version]:
            del self._slots[slot.version]

    def counts(self) -> dict[int, int]:
        return {version: len(self._slots[version]) for version in sorted(self._slots)}

    def oldest_first(self, below: float = float("inf")) -> Iterable[Slot]:
        for version in sorted(self._slots):
            if version < below:
                yield from self._slots[version].values()


def can_wait(groups_by_due_step: Mapping[int, int], step: int, batch_size: int) -> bool:
    """Whether the groups that `step` leaves behind can all still train by their due steps."""
    waiting = 0
    for due, groups in sorted(groups_by_due_step.items()):
        waiting += groups
        if waiting > max(due - step, 0) * batch_size:
            return False
    return True


class Buffer:
    def __init__(self, rules: Rules, released: int = 0, next_position: int = 0) -> None:
        self.rules = rules
        self.released = released
        self.running = _ByVersion()
        self.ready = _ByVersion()
        self._next_position = next_position
        self._retries: deque[Slot] = deque()

    @property
    def upcoming(self) -> int:
        """The position that the next admission gets."""
        return self._retries[0].position if self._retries else self._next_position

    @property
    def needs_more(self) -> bool:
        """False once every group that the run's last step needs has been admitted."""
        return (
            len(self.running) + len(self.ready) < (self.rules.steps - self.released) * self.rules.batch_size
        )

    def has_room(self, version: int) -> bool:
        """The paper's equation 3, for a generator that has loaded `version`."""
        return self.room(version) > 0

    def room(self, version: int) -> int:
        return self._limit(version) - len(self.running) - len(self.ready)

    def admit(self, version: int) -> Slot:
        if self._retries:
            failed = self._retries.popleft()
            slot = Slot(failed.position, failed.attempt + 1, version)
        else:
            slot = Slot(self._next_position, 0, version)
            self._next_position += 1
        self.running.add(slot)
        return slot

    def finish(self, slot: Slot, oldest_version: int) -> Slot:
        self.running.remove(slot)
        finished = replace(slot, version=oldest_version)
        self.ready.add(finished)
        return finished

    def restart(self, slot: Slot, attempt: int, version: int) -> Slot:
        """For a group that has kept its place while it waited for a generator."""
        self.running.remove(slot)
        self.running.add(restarted := Slot(slot.position, attempt, version))
        return restarted

    def discard(self, slot: Slot) -> None:
        self.running.remove(slot)

    def retry(self, slot: Slot) -> None:
        self.running.remove(slot)
        self._retries.append(slot)

    def restore(
        self, ready: Iterable[Slot], lost: Iterable[Slot], running: Iterable[Slot] = ()
    ) -> list[Slot]:
        """Take back the ledger's groups. Returns those that today's rules have no room for."""
        rejected = []
        places = dict.fromkeys(ready, self.ready) | dict.fromkeys(running, self.running)
        for slot in sorted(places, key=lambda slot: slot.version):
            # Under `keep` a group may rightly be later than its admission foresaw.
            if self.has_room(self.released if self.rules.stragglers == "keep" else slot.version):
                places[slot].add(slot)
            else:
                rejected.append(slot)
        self._retries.extend(sorted([*lost, *rejected], key=lambda slot: slot.position))
        return rejected

    def release(self) -> Release | None:
        """The next batch, if it is full and no straggler holds it up."""
        rules, step = self.rules, self.released + 1
        if len(self.ready) < rules.batch_size or not self._stragglers_can_wait(step):
            return None
        ready = self.ready.oldest_first()
        if rules.in_order:
            ready = sorted(ready, key=lambda slot: slot.position)
        batch = list(islice(ready, rules.batch_size))
        if rules.in_order and self._awaits_one_before(batch[-1].position):
            return None
        for slot in batch:
            self.ready.remove(slot)
        self.released = step
        overdue = []
        if rules.stragglers == "drop" and rules.max_lag is not None:
            for slots in (self.ready, self.running):
                for slot in list(slots.oldest_first(below=step - rules.max_lag)):
                    slots.remove(slot)
                    overdue.append(slot)
        return Release(step, batch, overdue)

    def _limit(self, version: int) -> int:
        rules = self.rules
        last_step = rules.steps if rules.max_lag is None else min(rules.steps, version + rules.max_lag + 1)
        return min((last_step - self.released) * rules.batch_size, rules.size)

    def _awaits_one_before(self, position: int) -> bool:
        # A resume with a smaller buffer may leave no room for a retry, and waiting for it would never end.
        retries = self._retries if self.running or self.has_room(self.released) else ()
        return any(slot.position < position for slot in (*self.running.oldest_first(), *retries))

    def _stragglers_can_wait(self, step: int) -> bool:
        rules = self.rules
        if rules.stragglers != "wait" or rules.max_lag is None:
            return True
        left_behind = self.running.counts()
        to_take = rules.batch_size
        for version, count in self.ready.counts().items():
            taken = min(count, to_take)
            to_take -= taken
            left_behind[version] = left_behind.get(version, 0) + count - taken
        by_due_step = {version + rules.max_lag + 1: count for version, count in left_behind.items()}
        return can_wait(by_due_step, step, rules.batch_size)
