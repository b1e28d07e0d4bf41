"""Sharing one GPU: the trainer takes what it needs, then a teacher, and the generator a share of the rest."""

import asyncio
import os
import socket
from contextlib import suppress

import structlog

from areal_bus.bus.link import Link
from areal_bus.bus.queries import ask_status
from areal_bus.events import Status, WorkerStatus
from areal_bus.records import Role
from areal_bus.system.devices import BORROWS_A_DEVICE

log = structlog.get_logger()


def may_allocate(status: Status, host: str, device: str, after_teachers: bool = False) -> bool:
    """Whether those before us on our GPUs have their memory. That is unknown until they have joined."""
    ranks, teachers = _of(status, "trainer"), _of(status, "teacher") if after_teachers else []
    if len(ranks) < status.ranks or (after_teachers and not teachers):
        return False
    return all(worker.ready for worker in (*ranks, *teachers) if _is_on(worker, host, device))


def may_borrow(status: Status, host: str, device: str) -> bool:
    """Each of our GPUs needs a ready rank. While the split changes, those that have joined may be others."""
    ready = [rank for rank in _of(status, "trainer") if rank.ready]
    gpus = device.removeprefix("cuda:").split(",")
    return all(any(_is_on(rank, host, gpu) for rank in ready) for gpu in gpus)


async def let_the_trainer_allocate_first(link: Link) -> bool:
    """A generator waits for the teacher too. Returns whether the trainer is on one of our GPUs."""
    if not link.on_gpu:
        return False
    host, after_teachers = socket.gethostname(), link.role == "generator" and bool(link.config.teacher.model)
    log.info("waiting until the trainer has its memory, or is on another GPU", teacher_too=after_teachers)
    while True:
        with suppress(TimeoutError):
            status = await ask_status(link.sockets, link.address, run=link.run)
            is_early = BORROWS_A_DEVICE in os.environ and not may_borrow(status, host, link.device)
            if may_allocate(status, host, link.device, after_teachers) and not is_early:
                return any(_is_on(rank, host, link.device) for rank in _of(status, "trainer"))
        await asyncio.sleep(link.config.bus.heartbeat_s)


def _of(status: Status, role: Role) -> list[WorkerStatus]:
    return [worker for worker in status.workers if worker.role == role]


def _is_on(worker: WorkerStatus, host: str, device: str) -> bool:
    ours, theirs = (set(name.removeprefix("cuda:").split(",")) for name in (device, worker.device))
    return worker.host == host and bool(ours & theirs)
