"""Which generator's engine each answer runs on, and the slots that this takes.

A group's *owner* holds its lease, runs its episodes and delivers it. An answer is sampled on its *host*,
which is the owner unless the answer is *away*. Its host then holds a lease on it as a *guest*.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from areal_bus.events import Event, Heartbeat, HostLost, Move, Revoke
from areal_bus.records import group_name
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.evaluation import EvalTask
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.workers import BORROWERS, Worker, Workers

_SLACK = 1.06  # answers stay together, and share their prompt's cache, until their host is this much fuller
_IDLE_HEARTBEATS = 3  # after which a host has saved all that it has
Suits = Callable[[Worker[Any]], bool]


def capacity_on_a_borrowed_gpu(max_concurrent: int) -> int:
    """The trainer keeps most of the memory, and answers beyond the rest would only wait in the engine."""
    return max(max_concurrent // 4, 1)


class Guest(NamedTuple):
    """Its lease does not name the attempt, so it goes on when its group gets a new owner."""

    group: str
    answer: int

    @property
    def lease(self) -> str:
        return f"{self.group}/{self.answer}"


@dataclass
class RunningGroup:
    work: Slot | EvalTask
    size: int
    ended: dict[int, int] = field(default_factory=dict)  # each answer's length
    away: set[int] = field(default_factory=set)
    moved_at: dict[int, int] = field(default_factory=dict)  # each answer's length at its last move
    crashed_at: dict[int, int] = field(default_factory=dict)  # and at the last crash of a host
    stay_at_home: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)  # after the controller's restart: a host may yet name them
    has_saved_tokens: bool = False
    runs_alone: bool = False
    idle: tuple[int, int] = 0, 0  # while it has no owner: its tokens, and the heartbeats since they grew

    @cached_property
    def name(self) -> str:
        return group_name(self.work.lease)

    def guest(self, answer: int) -> Guest:
        return Guest(self.name, answer)


class Hosting:
    def __init__(self, workers: Workers[Any], lengths: Lengths) -> None:
        self.groups: dict[str, RunningGroup] = {}  # by name, with those that wait for a new owner
        self.notices: list[tuple[str, Event]] = []  # for generators. The caller sends and clears them.
        self.may_spread = True
        self.mixes_versions = True  # whether an answer may go on under a newer version than it began with
        self.lends = False  # whether borrowers may host answers
        self._workers, self._lengths = workers, lengths

    def group_of(self, work: Slot | EvalTask) -> RunningGroup | None:
        return self.groups.get(group_name(work.lease))

    def find(self, answer_name: str) -> tuple[RunningGroup, int] | None:
        name, _, number = answer_name.rpartition("/")
        group = self.groups.get(name)
        return (group, int(number)) if group and number.isdecimal() and int(number) < group.size else None

    def owner(self, group: RunningGroup) -> Worker[Any] | None:
        return self._workers.holder(group.work.lease)

    def host(self, group: RunningGroup, answer: int) -> Worker[Any] | None:
        return self._workers.holder(group.guest(answer).lease) if answer in group.away else self.owner(group)

    def running_lengths(self, group: RunningGroup, removed: Worker[Any] | None = None) -> dict[int, int]:
        """Of its unfinished answers, as last heard. `removed` has just lost its leases."""
        lengths = {}
        for answer in range(group.size):
            if answer not in group.ended and (host := self.host(group, answer) or removed):
                lengths[answer] = host.lengths.get(group.guest(answer).lease, group.crashed_at.get(answer, 0))
        return lengths

    # Starting and ending.

    @property
    def spreads(self) -> bool:
        has_borrowers = self.lends and self._workers.capacity(BORROWERS) > 0
        return self.may_spread and (self._lengths.are_long or has_borrowers)

    def free_slots(self, suits: Suits) -> int:
        return sum(self._workers.free_slots(pool, suits) for pool in self._pools(suits))

    def start(self, work: Slot | EvalTask, size: int, owner: Worker[Any], runs_alone: bool) -> RunningGroup:
        """A new attempt plays every episode again, so none of them has ended."""
        group = self.groups.setdefault(group_name(work.lease), RunningGroup(work, size))
        if runs_alone:
            self._bring_home(group)
        group.work, group.runs_alone = work, runs_alone
        group.ended, group.awaited, group.idle = {}, set(), (0, 0)
        self._workers.grant(owner, work.lease, work, size - len(group.away), runs_alone)
        self._reweigh(group)
        return group

    def expect(self, slot: Slot, size: int) -> None:
        self.groups[group_name(slot.lease)] = RunningGroup(slot, size, awaited=set(range(size)))

    def can_continue(self, work: Slot | EvalTask) -> bool:
        group = self.group_of(work)
        return bool(group and (group.has_saved_tokens or group.away))

    def spread(self, group: RunningGroup, suits: Suits) -> None:
        """Give each answer of a group that is about to start to a generator that has few."""
        host = owner = self.owner(group)
        assert host and owner
        self._workers.reweigh(group.work.lease, at_home := len(group.stay_at_home), group.size)
        pools = self._pools(suits)
        for answer in sorted(set(range(group.size)) - group.away - group.stay_at_home):
            found = filter(None, (self._workers.least_loaded(pool, 1, suits) for pool in pools))
            emptiest = min(found, key=lambda worker: worker.load)
            if host.load >= host.capacity or host.load > emptiest.load * _SLACK:
                host = emptiest
            if host is owner:
                self._workers.reweigh(group.work.lease, at_home := at_home + 1, group.size)
            else:
                self._add_guest(group, answer, host)

    def hear(self, worker: Worker[Any], heartbeat: Heartbeat) -> None:
        """Call it before `Workers.hear`, which would revoke the guests that an earlier controller placed."""
        for lease in heartbeat.leases:
            if lease not in worker.leases and (found := self.find(lease)):
                self._adopt(*found, worker, heartbeat.version or 0)
        for episode in heartbeat.ended.keys() - worker.ended:
            self.end_answer(worker, episode, heartbeat.ended[episode])
        worker.ended = set(heartbeat.ended)

    def end_answer(self, owner: Worker[Any], episode: str, tokens: int) -> None:
        """Its slot is free at once, although the rest of its group goes on."""
        lease, _, number = episode.rpartition("/")
        if lease in owner.leases and (found := self.find(f"{group_name(lease)}/{number}")):
            group, answer = found
            if isinstance(group.work, Slot) and answer not in group.ended:
                self._lengths.note(tokens)
            group.ended[answer] = tokens
            self._remove_guest(group, answer)
            self._reweigh(group)

    def note_last_answers(self, slot: Slot, owner: Worker[Any]) -> None:
        """A group is often delivered before a heartbeat has told of the end of its longest answer."""
        if group := self.group_of(slot):
            for tokens in filter(None, self.running_lengths(group, owner).values()):
                self._lengths.note(tokens)

    def forget(self, work: Slot | EvalTask) -> None:
        if group := self.groups.pop(group_name(work.lease), None):
            for answer in list(group.away):
                self._remove_guest(group, answer)

    # Moving.

    def may_move(self, group: RunningGroup, answer: int) -> bool:
        is_running = answer not in group.ended and self.owner(group) is not None
        return (
            is_running
            and isinstance(group.work, Slot)
            and not group.runs_alone
            and answer not in group.stay_at_home
        )

    def move(self, group: RunningGroup, answer: int, host: Worker[Any] | None) -> None:
        """None is home, even if the owner has no room: its engine then queues the answer."""
        owner = self.owner(group)
        if former := self._remove_guest(group, answer):
            self.notices.append((former.name, Revoke(leases=[group.guest(answer).lease])))
        if owner and host and host is not owner:
            self._add_guest(group, answer, host)
            if not former:  # or the owner hears from the former host, and asks again
                self.notices.append((owner.name, Move(lease=group.work.lease, answer=answer)))
        self._reweigh(group)

    def lose(self, guest: Guest) -> None:
        """Its host is gone, so its owner goes on from its saved tokens."""
        if group := self.groups.get(guest.group):
            group.away.discard(guest.answer)
            self._reweigh(group)
            if owner := self.owner(group):
                self.notices.append((owner.name, HostLost(lease=group.work.lease, answer=guest.answer)))

    def note_crash(self, guest: Guest, tokens: int) -> None:
        """Of its host. An answer that has not advanced may be the cause, and gets no other host."""
        if group := self.groups.get(guest.group):
            if group.has_saved_tokens and tokens > group.crashed_at.get(guest.answer, 0):
                group.crashed_at[guest.answer] = tokens
            else:
                group.stay_at_home.add(guest.answer)

    def free_idle_slots(self, waiting: Iterable[Slot]) -> None:
        """Call it once a heartbeat, with the groups that have no owner to say that their answers have ended.

        Their guests would otherwise keep the very slots that these groups wait for.
        """
        for group in filter(None, map(self.group_of, waiting)):
            tokens, (before, heartbeats) = sum(self.running_lengths(group).values()), group.idle
            group.idle = tokens, heartbeats + 1 if tokens == before else 0
            if group.idle[1] >= _IDLE_HEARTBEATS:
                self._bring_home(group)

    def lend(self, trainer_waits: bool) -> None:
        if self.lends and not trainer_waits:
            for guest in list(self._lent()):
                group = self.groups[guest.group]
                self.move(group, guest.answer, self._emptiest(group.work.version))
        self.lends = trainer_waits

    def _pools(self, suits: Suits) -> tuple[str, ...]:
        """Borrowers wait until most generators have a version, or a recall would swamp the few that do."""
        may_borrow = self.lends and self._workers.share("generator", suits) >= 0.5
        return ("generator", BORROWERS) if may_borrow else ("generator",)

    def _emptiest(self, version: int) -> Worker[Any] | None:
        """Even if it has no room: its engine then queues the answer."""
        worker = self._workers.least_loaded(
            "generator", -math.inf, lambda worker: worker.capacity > 0 and (worker.version or 0) >= version
        )
        return None if worker and worker.is_reserved else worker

    def _lent(self) -> Iterable[Guest]:
        borrowers = (worker for worker in self._workers.of("generator") if worker.borrows)
        return (lease.work for worker in borrowers for lease in worker.leases.values())

    def _bring_home(self, group: RunningGroup) -> None:
        for answer in sorted(group.away):
            self.move(group, answer, None)

    def _adopt(self, group: RunningGroup, answer: int, host: Worker[Any], version: int) -> None:
        if answer in group.awaited and version >= group.work.version:
            group.awaited.remove(answer)
            if (self.lends or not host.borrows) and not host.is_reserved:
                self._add_guest(group, answer, host)
                self._reweigh(group)

    def _add_guest(self, group: RunningGroup, answer: int, host: Worker[Any]) -> None:
        guest = group.guest(answer)
        group.away.add(answer)
        self._workers.grant(host, guest.lease, guest, 1)

    def _remove_guest(self, group: RunningGroup, answer: int) -> Worker[Any] | None:
        """Returns its host, whose next heartbeat gets the lease revoked."""
        group.away.discard(answer)
        group.awaited.discard(answer)
        if host := self._workers.holder(lease := group.guest(answer).lease):
            self._workers.settle(host.name, lease)
        return host

    def _reweigh(self, group: RunningGroup) -> None:
        if self.owner(group) and not group.runs_alone:
            episodes = group.size - len(group.ended)
            self._workers.reweigh(group.work.lease, episodes - len(group.away), episodes)
