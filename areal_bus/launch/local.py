"""`areal-bus train`: every role on this machine, supervised until the run ends."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from areal_bus.bus.keys import ensure_key
from areal_bus.bus.queries import ask_status
from areal_bus.bus.sockets import LOOPBACK, Sockets
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Status
from areal_bus.launch.children import Child
from areal_bus.launch.movable import DeviceSupervisor
from areal_bus.launch.placement import MovableDevices, Placement
from areal_bus.launch.supervisor import Supervisor
from areal_bus.observe.progress import Progress
from areal_bus.observe.status import stored_status
from areal_bus.store.folder import RunFolder
from areal_bus.system.signals import StopSignals
from areal_bus.system.threads import race

POLL_S = 0.25


async def run_locally(
    config: Config,
    placements: Sequence[Placement],
    progress: Progress,
    config_arguments: Sequence[str],
    movable: MovableDevices | None = None,
) -> tuple[Status | None, int]:
    """Returns the last status (None if the run could not stop in order) and the stop signal's exit status."""
    folder, signals = RunFolder(config.output), StopSignals()
    supervisor = Supervisor(config, signals, progress.say, folder.logs)

    async def stop_on_signals() -> None:
        await signals.until_requested()
        progress.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
        supervisor.terminate("controller")
        await signals.until_forced()

    async def run_workers(sockets: Sockets) -> NoReturn:
        while not (address := supervisor.address):  # noqa: ASYNC110 - it comes in a file
            await asyncio.sleep(0.05)
        async with asyncio.TaskGroup() as tasks:
            others = DeviceSupervisor(movable, config, supervisor, sockets, address).run if movable else None
            tasks.create_task(supervisor.supervise_workers(placements, sockets, address, others=others))
            while True:
                with suppress(TimeoutError):
                    progress.update(await ask_status(sockets, address))
                await asyncio.sleep(POLL_S)

    folder.create()
    with Sockets(ensure_key()) as sockets:
        supervising = supervisor.supervise_controller(config_arguments, LOOPBACK)
        controller: Child | None = await race(supervising, stop_on_signals(), run_workers(sockets))
    progress.catch_up()
    if controller and controller.status == 0:
        progress.update(status := stored_status(folder))
        return status, signals.exit_status
    if not controller or (signals.first and controller.status < 0):
        return None, signals.exit_status
    failed = supervisor.failed_worker or controller
    kind = UserError if failed.status == UserError.exit_status else RunFailed
    raise kind(failed.failure_message().removeprefix("controller: "))
