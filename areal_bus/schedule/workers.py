"""Who is in the run, and what work each one holds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from areal_bus.events import Heartbeat, WorkerStatus
from areal_bus.records import Role
from areal_bus.schedule.loads import Loads, Place
from areal_bus.schedule.pace import Pace

Work = TypeVar("Work")
BORROWERS = "borrowers"  # a pool of workers, as each role is. They are not in the pool of generators.
EPISODES_PER_SLOT = 2  # an episode takes memory and processes on its group's owner, wherever it is sampled


@dataclass
class Lease(Generic[Work]):
    work: Work
    weight: int
    renewed_at: float
    episodes: int = 0  # that have not ended
    restored: bool = False  # from the ledger, and not yet confirmed


@dataclass
class Worker(Generic[Work]):
    name: str
    role: Role
    host: str = ""
    pid: int = 0
    device: str = "cpu"
    oldest_weights: int = 0  # the oldest version that it may still read
    ready: bool = False
    version: int | None = None
    capacity: int = 0
    load: int = 0
    episodes: int = 0
    leases: dict[str, Lease[Work]] = field(default_factory=dict)
    delivered: set[str] = field(default_factory=set)  # ended leases that its heartbeats may still name
    heard_at: float = 0.0
    progress: int = 0
    progressed_at: float = 0.0
    serves_at: str | None = None
    holds: int | None = None
    leaving: bool = False
    warnings: list[str] = field(default_factory=list)
    joined: bool = True  # False while we know it only from the ledger
    seniority: int = 0
    borrows: bool = False  # a trainer's device
    is_reserved: bool = False  # for work that runs alone
    lengths: Mapping[str, int] = field(default_factory=dict)  # this and the next as in its last heartbeat
    ended: set[str] = field(default_factory=set)
    pace: Pace = field(default_factory=Pace)

    @property
    def pool(self) -> str:
        return BORROWERS if self.borrows else self.role

    def may_own(self, episodes: int) -> bool:
        return self.episodes + episodes <= EPISODES_PER_SLOT * self.capacity

    @property
    def label(self) -> str:
        return f"{self.host}/{self.pid}" if self.joined else self.name


class Workers(Generic[Work]):
    """A lease lives while its worker's heartbeats name it and show progress."""

    def __init__(
        self, clock: Callable[[], float], lease_s: float, stall_s: float, has_a_teacher: bool = False
    ) -> None:
        self.roles: list[Role] = ["generator", "reward", "trainer"]  # those that the run needs
        if has_a_teacher:
            self.roles.append("teacher")
        self.by_name: dict[str, Worker[Work]] = {}
        self._clock = clock
        self._lease_s = lease_s
        self._stall_s = stall_s
        self._by_role: dict[Role, dict[str, Worker[Work]]] = {}
        self._holders: dict[str, Worker[Work]] = {}
        self._ready: defaultdict[str, Loads] = defaultdict(Loads)
        self._arrivals = itertools.count()

    def join(self, worker: Worker[Work]) -> None:
        """A worker that joins twice keeps its leases."""
        if known := self.by_name.get(worker.name):
            known.host, known.pid, known.device, known.joined = worker.host, worker.pid, worker.device, True
            worker = known
        else:
            worker.seniority = next(self._arrivals)
        self.by_name[worker.name] = self._by_role.setdefault(worker.role, {})[worker.name] = worker
        worker.heard_at = worker.progressed_at = self._clock()
        self._rank(worker)

    def expect(self, name: str, lease: str, work: Work, weight: int, within_s: float) -> None:
        """Keep a lease from before a restart for the generator that held it, if that comes back soon."""
        if name not in self.by_name:
            self.join(Worker(name, "generator", joined=False))
        worker = self.by_name[name]
        self.grant(worker, lease, work, weight)
        self.reweigh(lease, weight, episodes=weight)
        worker.leases[lease].restored = True
        worker.heard_at = worker.leases[lease].renewed_at = self._clock() + within_s - self._lease_s

    def extend_deadlines(self, seconds: float) -> None:
        """Call it when the controller itself has paused, so that no worker is taken for dead."""
        now = self._clock()
        for worker in self.by_name.values():
            worker.heard_at = min(worker.heard_at + seconds, now)
            for lease in worker.leases.values():
                lease.renewed_at = min(lease.renewed_at + seconds, now)

    def heard_at(self, name: str) -> float:
        return self.by_name[name].heard_at

    def silence(self, worker: Worker[Work]) -> float:
        return self._clock() - worker.heard_at

    def leave(self, name: str) -> list[Work]:
        worker = self.by_name.pop(name)
        del self._by_role[worker.role][name]
        lost = [self._end(worker, lease) for lease in list(worker.leases)]
        self._ready[worker.pool].remove(name)
        return lost

    def of(self, role: Role) -> Iterable[Worker[Work]]:
        return self._by_role.get(role, {}).values()

    @property
    def has_every_role(self) -> bool:
        return all(self._ready[role] for role in self.roles)

    def capacity(self, pool: str) -> int:
        """Of those that are ready, as in the next two."""
        return self._ready[pool].capacity

    def free_slots(self, pool: str, suits: Callable[[Worker[Work]], bool]) -> int:
        return sum(free for place, free in self._ready[pool].free_slots() if suits(self.by_name[place.name]))

    def share(self, pool: str, suits: Callable[[Worker[Work]], bool]) -> float:
        """Of the capacity."""
        kinds = self._ready[pool].capacities()
        suitable = sum(slots for place, slots in kinds if suits(self.by_name[place.name]))
        return suitable / max(self.capacity(pool), 1)

    def fits_evenly(self, pool: str, count: int, to_come: int, suits: Callable[[Worker[Work]], bool]) -> bool:
        """Whether those that suit can take `count` of `to_come`, and none end up above the mean."""
        loads = self._ready[pool]
        level = math.ceil((loads.load + to_come) / len(loads))
        kinds = (alike for alike in loads.emptiest(count) if suits(self.by_name[alike[0].name]))
        return sum(max(level - place.load, 0) for alike in kinds for place in alike) >= count

    def hear(self, name: str, heartbeat: Heartbeat) -> list[str]:
        """Renew the leases that the heartbeat names. Returns those that were taken from the worker."""
        worker, now = self.by_name[name], self._clock()
        if heartbeat.progress != worker.progress or not heartbeat.leases:
            worker.progressed_at = now
        worker.heard_at, worker.progress = now, heartbeat.progress
        worker.ready, worker.version, worker.capacity = heartbeat.ready, heartbeat.version, heartbeat.capacity
        worker.serves_at, worker.holds = heartbeat.serves_at, heartbeat.holds if heartbeat.serves_at else None
        worker.leaving, worker.warnings = heartbeat.leaving, heartbeat.warnings
        worker.lengths = heartbeat.lengths
        worker.pace.hear(heartbeat.sampled_tokens, heartbeat.answer_s)
        self._rank(worker)
        if heartbeat.ready and heartbeat.version is not None:
            worker.oldest_weights = heartbeat.version
        if now - worker.progressed_at <= self._stall_s:
            for lease in worker.leases if heartbeat.blocked else worker.leases.keys() & heartbeat.leases:
                worker.leases[lease].renewed_at = now
        for name, held in worker.leases.items():
            if held.restored and name not in heartbeat.leases:  # the last controller died before it was sent
                held.renewed_at = -math.inf
            held.restored = False
        # Revoking a delivered group would make the worker drop it before the ledger has it.
        worker.delivered.intersection_update(heartbeat.leases)
        return [
            lease
            for lease in heartbeat.leases
            if lease not in worker.leases and lease not in worker.delivered
        ]

    def least_loaded(
        self, pool: str, weight: float, suits: Callable[[Worker[Work]], bool] = lambda _: True
    ) -> Worker[Work] | None:
        """`suits` may look only at a worker's version and capacity."""
        for place in sorted(self._ready[pool].with_room(weight)):
            if suits(worker := self.by_name[place.name]):
                return worker
        return None

    def find_room(
        self, pool: str, weight: int, alone: bool, suits: Callable[[Worker[Work]], bool] = lambda _: True
    ) -> Worker[Work] | None:
        worker = self.least_loaded(pool, weight, suits)
        if worker and alone:
            return None if worker.leases else worker
        return (
            self.with_fewest_episodes(weight, weight, suits)
            if worker and not worker.may_own(weight)
            else worker
        )

    def with_fewest_episodes(
        self, weight: int, episodes: int, suits: Callable[[Worker[Work]], bool]
    ) -> Worker[Work] | None:
        """Of the generators with room for both. Unlike `least_loaded`, it looks at each that suits."""
        kinds = (alike for alike in self._ready["generator"].kinds() if suits(self.by_name[alike[0].name]))
        with_room = (self.by_name[p.name] for alike in kinds for p in alike if p.load + weight <= p.capacity)
        able = (worker for worker in with_room if worker.may_own(episodes))
        return min(able, key=lambda worker: worker.episodes, default=None)

    def grant(self, worker: Worker[Work], lease: str, work: Work, weight: int, alone: bool = False) -> None:
        if alone:
            worker.is_reserved, weight = True, worker.capacity
        worker.leases[lease] = Lease(work, weight, self._clock())
        worker.load += weight
        self._holders[lease] = worker
        self._rank(worker)

    def reweigh(self, lease: str, weight: int, episodes: int) -> None:
        worker = self._holders[lease]
        held = worker.leases[lease]
        worker.load += weight - held.weight
        worker.episodes += episodes - held.episodes
        held.weight, held.episodes = weight, episodes
        self._rank(worker)

    def holder(self, lease: str) -> Worker[Work] | None:
        return self._holders.get(lease)

    def settle(self, name: str, lease: str, kind: type | tuple[type, ...] = object) -> Work | None:
        """End a lease and return its work; None if that worker holds no such lease on that kind of work."""
        worker = self._holders.get(lease)
        if worker and worker.name == name and isinstance(worker.leases[lease].work, kind):
            return self._end(worker, lease)
        return None

    def silent(self) -> list[str]:
        deadline = self._clock() - self._lease_s
        return [name for name, worker in self.by_name.items() if worker.heard_at < deadline]

    def expire(self) -> list[Work]:
        """End the leases that live workers no longer name. A silent worker's end when it is removed."""
        expired = [
            (worker, lease)
            for worker in self.by_name.values()
            for lease, held in worker.leases.items()
            if held.renewed_at < worker.heard_at - self._lease_s
        ]
        return [self._end(worker, lease) for worker, lease in expired]

    def statuses(self, busy: Mapping[str, float]) -> list[WorkerStatus]:
        return [
            WorkerStatus(
                name=worker.name,
                role=worker.role,
                host=worker.host,
                pid=worker.pid,
                device=worker.device,
                version=worker.version,
                ready=worker.ready,
                load=worker.load,
                capacity=worker.capacity,
                busy=busy.get(worker.name),
                silent_s=round(self.silence(worker), 1),
            )
            for worker in self.by_name.values()
            if worker.joined
        ]

    def _end(self, worker: Worker[Work], lease: str) -> Work:
        ended = worker.leases.pop(lease)
        worker.load -= ended.weight
        worker.episodes -= ended.episodes
        worker.is_reserved &= bool(worker.leases)
        del self._holders[lease]
        self._rank(worker)
        return ended.work

    def _rank(self, worker: Worker[Work]) -> None:
        if worker.ready:
            load = worker.load + worker.is_reserved  # so that not even work with no weight fits
            place = Place(load, worker.seniority, worker.name, worker.version, worker.capacity)
            self._ready[worker.pool].put(place)
        else:
            self._ready[worker.pool].remove(worker.name)
