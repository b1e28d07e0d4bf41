"""Learning that the run has ended, and whether a role that was told to stop is still doing so."""

import asyncio
import faulthandler
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from areal_bus.bus.codec import decode
from areal_bus.bus.keys import read_key
from areal_bus.bus.queries import ask_status
from areal_bus.bus.sockets import WORKERS_TOPIC, Address, Sockets, messages
from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.events import BadEvent, RunEnded, Status
from areal_bus.observe.tracking import CATCH_UP_S
from areal_bus.schedule.training import stop_patience_s
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.system.signals import StopSignals

_EXIT_S = 5.0  # for a sound process to say goodbye and exit


def grace_s(config: Config) -> float:
    """How long a process that should end may show no sign of life."""
    return stop_patience_s(config) + _EXIT_S


async def hear_the_end(sockets: Sockets, address: Address, retry_s: float) -> RunEnded:
    while not (status := await _status(address)):  # noqa: ASYNC110 - the controller is away
        await asyncio.sleep(retry_s)
    if status.state not in ("running", "stopping"):
        return RunEnded(state=status.state, error=status.error)
    with sockets.subscribe(address.at(status.ports["broadcasts"]), WORKERS_TOPIC) as broadcasts:
        async for frames in messages(broadcasts):
            with suppress(BadEvent):
                if isinstance(event := decode(frames[-1]).event, RunEnded):
                    return event
    raise AssertionError("a socket's messages never end")


async def is_running(address: Address | None) -> bool:
    return bool((status := await _status(address)) and status.state == "running")


async def until_unresponsive(config: Config, address: Callable[[], Address | None], pid: int) -> None:
    """Returns when a process that was told to stop is no longer on its way to a checkpoint."""
    limit_s = grace_s(config) + (CATCH_UP_S if config.track.tensorboard or config.track.wandb else 0)
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline:
        await asyncio.sleep(config.bus.heartbeat_s)
        if (status := await _status(address())) and _is_at_work(status, pid, limit_s):
            deadline = time.monotonic() + limit_s


def exit_if_a_stop_hangs(
    signals: StopSignals, config: Config, address: Callable[[], Address | None], status: int
) -> None:
    """End this role after a stop signal, even if its event loop or its disk is blocked."""

    def watch() -> None:
        signals.wait_in_a_thread()
        asyncio.run(until_unresponsive(config, address, os.getpid()))
        try:
            faulthandler.dump_traceback()
            os.write(2, b"error: it was told to stop but was stuck, so it ended with no new checkpoint.\n")
        finally:
            os._exit(status)

    threading.Thread(target=watch, name="stop", daemon=True).start()


def controllers_info(folder: RunFolder, pid: int) -> RunInfo | None:
    """None until that controller has written where it listens, or if the folder has gone."""
    with suppress(OSError, UserError):
        if folder.holds_a_run() and (info := folder.info()).pid == pid:
            return info
    return None


def controllers_address(folder: RunFolder, pid: int) -> Address | None:
    return Address.parse(info.address) if (info := controllers_info(folder, pid)) else None


def _is_at_work(status: Status, pid: int, patience_s: float) -> bool:
    """The controller and the trainer each limit their own wait for a checkpoint."""
    return any(
        (worker.host, worker.pid) == (socket.gethostname(), pid)
        and worker.role in ("controller", "trainer")
        and worker.silent_s < patience_s
        for worker in status.workers
    )


async def _status(address: Address | None) -> Status | None:
    if address:
        with suppress(UserError, OSError), Sockets(read_key()) as sockets:  # a timeout, or a lost key
            return await ask_status(sockets, address)
    return None
