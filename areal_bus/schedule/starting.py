"""Which group starts next, and on which generator."""

from collections import deque
from collections.abc import Iterable, Iterator

from areal_bus.schedule.buffer import Buffer, Slot
from areal_bus.schedule.deaths import Deaths
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.hosting import Hosting, Suits
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.work import Work
from areal_bus.schedule.workers import Worker, Workers

_NEARLY_ALL = 0.95  # of the generators, after which new work does not wait for the rest to load its version


class Starting:
    def __init__(
        self,
        buffer: Buffer,
        workers: Workers[Work],
        evaluations: Evaluations,
        hosting: Hosting,
        deaths: Deaths,
        lengths: Lengths,
        group_size: int,
    ) -> None:
        # Admitted, but with no generator: those that have lost theirs, and then new ones, longest first.
        self.waiting: deque[Slot] = deque()
        self.admitted_early: list[Slot] = []  # for the ledger. The caller clears it.
        self._buffer, self._workers, self._evaluations = buffer, workers, evaluations
        self._hosting, self._deaths, self._lengths = hosting, deaths, lengths
        self._group_size = group_size

    def take_back(self, slots: Iterable[Slot]) -> None:
        """One that can go on keeps its place in the buffer, and its version, which its tokens still have."""
        continuing = []
        for slot in slots:
            if self._hosting.can_continue(slot):
                continuing.append(slot)
            else:
                self._hosting.forget(slot)
                self._buffer.retry(slot)
        self.waiting.extendleft(sorted(continuing, key=lambda slot: -slot.version))

    def assignments(self) -> Iterator[tuple[str, Slot]]:
        size = self._group_size
        while self.waiting or self._buffer.has_room(self._buffer.released):
            position = self.waiting[0].position if self.waiting else self._buffer.upcoming
            alone = self._deaths.runs_alone(position)
            if spreads := self._hosting.spreads and not self._deaths.against(position):
                owner = self._find_owner()
            else:
                owner = self._workers.find_room("generator", size, alone, self._may_start)
            if not owner:
                return
            assert owner.version is not None
            slot = self._take_next(owner.version)
            group = self._hosting.start(slot, size, owner, alone)
            if spreads:
                self._hosting.spread(group, self._is_as_new_as(owner.version))
            yield owner.name, slot

    def _is_as_new_as(self, version: int) -> Suits:
        return lambda worker: self._takes_groups(worker) and (worker.version or 0) >= version

    def _takes_groups(self, worker: Worker[Work]) -> bool:
        # Small groups must not keep taking the room that an evaluation's larger ones wait for.
        can_evaluate = worker.version == self._evaluations.version and not worker.borrows
        must_evaluate = can_evaluate and self._evaluations.unassigned()
        return worker.version is not None and worker.capacity > 0 and not must_evaluate

    def _may_start(self, worker: Worker[Work]) -> bool:
        if self.waiting:
            return self._is_as_new_as(self.waiting[0].version)(worker)
        return self._takes_groups(worker) and self._buffer.has_room(worker.version or 0)

    def _find_owner(self) -> Worker[Work] | None:
        """For a group whose answers may take any free slots."""
        earlier = self._hosting.group_of(self.waiting[0]) if self.waiting else None
        at_home = len(earlier.stay_at_home) if earlier else 0
        if not (owner := self._workers.least_loaded("generator", at_home, self._may_start)):
            return None
        if not self._has_slots_for(owner) or self._leaves_the_rest_to_others(owner):
            return None
        if owner.may_own(self._group_size):
            return owner
        owner = self._workers.with_fewest_episodes(at_home, self._group_size, self._may_start)
        return owner if owner and self._has_slots_for(owner) else None

    def _leaves_the_rest_to_others(self, owner: Worker[Work]) -> bool:
        """Or the first generators to load a version would take all the groups that it admits."""
        version, size = owner.version or 0, self._group_size
        suits = self._is_as_new_as(version)
        if not owner.load or self._workers.share("generator", suits) >= _NEARLY_ALL:
            return False
        to_start = (len(self.waiting) + max(self._buffer.room(version), 0)) * size
        return not self._workers.fits_evenly("generator", size, to_start, suits)

    def _has_slots_for(self, owner: Worker[Work]) -> bool:
        return self._hosting.free_slots(self._is_as_new_as(owner.version or 0)) >= self._group_size

    def _take_next(self, version: int) -> Slot:
        if not self.waiting:
            self._admit(version)
        slot = self.waiting.popleft()
        if not self._hosting.group_of(slot):  # this is its first generator
            return self._buffer.restart(slot, slot.attempt, version)
        if version == slot.version or self._hosting.mixes_versions:
            return self._buffer.restart(slot, slot.attempt + 1, slot.version)
        self._hosting.forget(slot)
        return self._buffer.restart(slot, slot.attempt + 1, version)

    def _admit(self, version: int) -> None:
        """Where lengths are known, admit the rest of a batch's tasks too, and start the longest first.

        The order changes only within those, so no task is put off for longer than that. If all could start
        at once it stays as it is, or the first generators to load a version would get all the long ones.
        """
        reorders = self._lengths.are_long and not self._all_could_start(version)
        slots = [self._buffer.admit(version)]
        lengths = {slots[0]: self._lengths.of_task(slots[0])}
        while reorders and lengths[slots[0]] and self._may_admit_early(slots[-1], version):
            slots.append(slot := self._buffer.admit(version))
            lengths[slot] = self._lengths.of_task(slot)
        self.waiting += sorted(slots, key=lambda slot: -(lengths[slot] or self._lengths.mean))
        self.admitted_early += list(self.waiting)[1:]

    def _all_could_start(self, version: int) -> bool:
        free_slots = self._workers.free_slots("generator", lambda _: True)
        return self._buffer.room(version) * self._group_size <= free_slots

    def _may_admit_early(self, last: Slot, version: int) -> bool:
        upcoming = self._buffer.upcoming
        is_in_its_batch = upcoming == last.position + 1 and upcoming % self._buffer.rules.batch_size > 0
        return is_in_its_batch and not last.attempt and self._buffer.has_room(version)
