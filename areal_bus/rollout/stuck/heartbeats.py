"""A generator's heartbeats while a workflow blocks its event loop, and so its link."""

import asyncio
import faulthandler
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import zmq

from areal_bus.bus.codec import decode, encode
from areal_bus.bus.link import Link
from areal_bus.bus.sockets import WORKERS_TOPIC, messages
from areal_bus.events import BadEvent, Heartbeat, RunEnded
from areal_bus.rollout.stuck.blocking import exit_now
from areal_bus.system.threads import race

_TEAR_DOWN_S = 2.0  # after the run has ended, for the loop to come back and end in the orderly way


async def send_heartbeats_while_blocked(link: Link, heartbeat: Callable[[], Heartbeat]) -> None:
    """Runs on another thread than the link, so it has sockets of its own."""
    ports, bus = link.welcome.ports, link.config.bus

    async def send() -> NoReturn:
        with link.sockets.connect(zmq.DEALER, link.address.at(ports["signals"])) as socket:
            while True:
                faulthandler.dump_traceback_later(2 * bus.stall_s, exit=True)  # puts off exit_if_loop_hangs
                progress = -time.monotonic_ns()  # the engine waits for the loop, and is not stuck
                changes = {"blocked": True, "capacity": 0, "progress": progress, "seconds": link.meter.read()}
                frame = encode(link.run, link.name, heartbeat().model_copy(update=changes))
                with suppress(zmq.Again):
                    await socket.send(frame, zmq.NOBLOCK)
                await asyncio.sleep(bus.heartbeat_s)

    async def exit_when_the_run_ends() -> None:
        with link.sockets.subscribe(link.address.at(ports["broadcasts"]), WORKERS_TOPIC) as socket:
            async for frames in messages(socket):
                with suppress(BadEvent):
                    if isinstance(event := decode(frames[-1], link.run).event, RunEnded):
                        await asyncio.sleep(_TEAR_DOWN_S)
                        exit_now("the run has ended, and the workflow blocks", int(event.state == "failed"))

    await race(send(), exit_when_the_run_ends())
