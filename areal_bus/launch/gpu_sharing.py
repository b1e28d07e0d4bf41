"""Sharing one GPU: the trainer takes what it needs, and the generator a share of what is left."""

import asyncio
import socket
from contextlib import suppress

import structlog

from areal_bus.bus.link import Link
from areal_bus.bus.queries import ask_status
from areal_bus.events import Status

log = structlog.get_logger()


def may_allocate(status: Status, host: str, device: str) -> bool:
    """Whether the trainer ranks on our GPUs have their memory. That is unknown until all have joined."""
    ranks = [worker for worker in status.workers if worker.role == "trainer"]
    ours = device.removeprefix("cuda:").split(",")
    return len(ranks) >= status.ranks and not any(
        not rank.ready and rank.host == host and rank.device.removeprefix("cuda:") in ours for rank in ranks
    )


async def let_the_trainer_allocate_first(link: Link) -> None:
    if not link.on_gpu:
        return
    log.info("waiting until the trainer has its memory, or is on another GPU")
    while True:
        with suppress(TimeoutError):
            status = await ask_status(link.sockets, link.address, run=link.run)
            if may_allocate(status, socket.gethostname(), link.device):
                return
        await asyncio.sleep(link.config.bus.heartbeat_s)
