"""One node's devices under `cluster.rebalance`: each runs the role that the controller's split gives it."""

import asyncio
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from areal_bus.bus.queries import ask
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.events import OfferDevices, Split
from areal_bus.launch.children import DO_NOT_RESTART, Child
from areal_bus.launch.placement import MovableDevices, Placement, lends
from areal_bus.launch.supervisor import Supervisor
from areal_bus.records import Role
from areal_bus.schedule.splits import Devices
from areal_bus.store.folder import RunFolder
from areal_bus.system.threads import race

_Task = asyncio.Task[Child | None]


class Job(NamedTuple):
    name: str
    placement: Placement
    devices: range  # counted within the node
    borrows: bool  # a generator on the devices of ranks

    @property
    def is_for_one_team(self) -> bool:
        """A borrower too, because the next team's ranks must take their memory before it does."""
        return self.placement.role == "trainer" or self.borrows


def jobs(movable: MovableDevices, config: Config, ranks_of_all: int) -> Iterator[Job]:
    """Ranks fill the node from one end and generators from the other, so a change moves few of them."""
    size, count = movable.per_generator(config), movable.number
    devices = Devices(movable.first, count, size)
    ranks = devices.ranks(ranks_of_all)

    def job(name: str, role: Role, start: int, width: int, borrows: bool = False) -> Job:
        gpus = tuple(movable.gpus[start : start + width])
        placement = Placement(role, gpus, movable.threads * width)
        return Job(name, placement, range(start, start + width), borrows)

    yield from (job(f"trainer-{index}", "trainer", index, 1) for index in range(ranks))
    for index in range(devices.generators(ranks_of_all)):
        yield job(f"generator-{index}", "generator", count - (index + 1) * size, size)
    for index in range(ranks // size if lends(config) else 0):
        yield job(f"borrower-{index}", "generator", index * size, size, borrows=True)


class _Running(NamedTuple):
    task: _Task
    retired: asyncio.Event


class DeviceSupervisor:
    def __init__(
        self,
        movable: MovableDevices,
        config: Config,
        supervisor: Supervisor,
        sockets: Sockets,
        address: Address,
    ) -> None:
        self._movable, self._config, self._supervisor = movable, config, supervisor
        self._sockets, self._address = sockets, address
        self._split: Split | None = None
        self._running: dict[Job, _Running] = {}
        self._leaving: dict[_Task, range] = {}  # with the devices that each still holds
        self._may_train: bool | None = None  # until we know which run this is
        self._notes: dict[str, str] = {}  # why a borrower is not running, by its name

    async def run(self) -> list[Child]:
        """Until no worker is left. Returns the last process of each rank and generator."""
        async with asyncio.TaskGroup() as tasks:
            await race(self._follow_the_split(tasks), self._supervisor.until_ending())
        ended = (task.result() for task, _ in self._running.values())
        return list(filter(None, ended))

    async def _follow_the_split(self, tasks: asyncio.TaskGroup) -> None:
        """Workers give up on a silent controller by themselves, and we do once they all have."""
        bus, started_at = self._config.bus, time.monotonic()
        while True:
            if split := await self._ask():
                if split.is_running and self._is_new(split):
                    self._change_to(split, tasks)
            elif all(task.done() for task, _ in self._running.values()) and (
                self._running or time.monotonic() - started_at > bus.controller_timeout_s
            ):
                return
            await asyncio.sleep(bus.heartbeat_s)

    def _is_new(self, split: Split) -> bool:
        return not self._split or (split.number, split.ranks) != (self._split.number, self._split.ranks)

    async def _ask(self, failure: str | None = None) -> Split | None:
        movable, config = self._movable, self._config
        offer = OfferDevices(
            first=movable.first,
            devices=movable.number,
            per_generator=movable.per_generator(config),
            may_train=self._may_train is not False,
            fewest_ranks=movable.fewest_ranks,
            lends=any(job.borrows and not task.done() for job, (task, _) in self._running.items()),
            notes=list(self._all_notes()),
            split=self._split.number if self._split else None,
            failure=failure,
        )
        with suppress(TimeoutError, UserError):
            reply = await ask(self._sockets, self._address, offer)
            assert isinstance(reply.event, Split)
            if self._may_train is None:
                folder = RunFolder(config.output)
                self._may_train = folder.holds_a_run() and folder.info().id == reply.run
            return reply.event
        return None

    def _all_notes(self) -> Iterator[str]:
        yield from self._notes.values()
        if self._may_train is False:
            yield (
                f"{socket.gethostname()} cannot see the run folder, so the trainer cannot grow onto that "
                "node or those after it."
            )

    def _change_to(self, split: Split, tasks: asyncio.TaskGroup) -> None:
        """End what must go. Each new process starts once those that held its devices have ended."""
        self._split, self._notes = split, {}
        wanted = list(jobs(self._movable, self._config, split.ranks))
        for job in [job for job in self._running if job.is_for_one_team or job not in wanted]:
            task, retired = self._running.pop(job)
            retired.set()
            self._leaving[task] = job.devices
            task.add_done_callback(self._leaving.pop)
        for job in (job for job in wanted if job not in self._running):
            before = [task for task, devices in self._leaving.items() if set(devices) & set(job.devices)]
            retired = asyncio.Event()
            self._running[job] = _Running(tasks.create_task(self._run(job, before, retired)), retired)
        trains = any(job.placement.role == "trainer" for job in wanted)
        if trains and lends(self._config) and not any(job.borrows for job in wanted):
            size = self._movable.per_generator(self._config)
            self._notes["all"] = (
                f"a node's trainer GPUs are not lent, because a generator needs {size} there."
            )

    async def _run(self, job: Job, before: Sequence[_Task], retired: asyncio.Event) -> Child | None:
        supervisor = self._supervisor
        if before:
            await asyncio.wait(before)
        if retired.is_set() or supervisor.is_ending:
            return None
        if job.borrows:
            await self._run_a_borrower(job, retired)
            return None
        child = await supervisor.supervise_worker(job.name, job.placement, self._sockets, True, retired)
        if (
            child.status
            and job.placement.role == "trainer"
            and not (retired.is_set() or supervisor.is_ending)
        ):
            split = await self._ask(failure=child.cause)
            if split and (split.is_about_to_change or self._is_new(split)):
                return None
        if not retired.is_set():
            await supervisor.fail_the_run_for(child, self._sockets)
        return child

    async def _run_a_borrower(self, job: Job, retired: asyncio.Event) -> None:
        """The run does not need it. One that was killed is started again, and one that failed is not."""
        supervisor = self._supervisor
        for _ in range(self._config.recovery.max_restarts + 1):
            child = await supervisor.supervise_worker(
                job.name, job.placement, self._sockets, False, retired, borrows=True
            )
            if retired.is_set() or supervisor.is_ending or child.status in (0, DO_NOT_RESTART):
                return
            if 0 < child.status < 128:
                break
        self._notes[job.name] = (
            f"a trainer's device ({job.placement.describe()}) is not lent, because {job.name} could not run "
            f"beside the trainer: {child.cause}. The run goes on without it."
        )
