"""`areal-bus train`: all four roles on this machine, watched over until the run ends."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from areal_bus.bus.keys import ensure_key
from areal_bus.bus.queries import ask_status
from areal_bus.bus.sockets import LOOPBACK, Address, Sockets
from areal_bus.config.schema import Config
from areal_bus.events import Status
from areal_bus.launch.children import Child
from areal_bus.launch.placement import Placement
from areal_bus.launch.supervisor import Supervisor, failure_of
from areal_bus.observe.progress import Progress
from areal_bus.observe.status import stored_status
from areal_bus.store.folder import RunFolder
from areal_bus.system.signals import StopSignals
from areal_bus.system.threads import race

POLL_S = 0.25


class LocalRun:
    signals: StopSignals
    _supervisor: Supervisor

    def __init__(self, config: Config, placements: Sequence[Placement], progress: Progress) -> None:
        self._config = config
        self._folder = RunFolder(config.output)
        self._placements = placements
        self._progress = progress

    async def run(self, config_arguments: Sequence[str]) -> Status | None:
        """The run's last status, or None if it was interrupted before it could stop in order."""
        self.signals = StopSignals()
        self._supervisor = Supervisor(self._config, self.signals, self._progress.say, self._folder.logs)
        self._folder.create()
        with Sockets(ensure_key()) as sockets:
            controller: Child | None = await race(
                self._supervisor.keep_controller(config_arguments, LOOPBACK),
                self._obey_signals(),
                self._keep_workers(sockets),
            )
        self._progress.catch_up()
        if controller and controller.status == 0:
            self._progress.update(status := stored_status(self._folder))
            return status
        if not controller or (self.signals.first and controller.status < 0):
            return None
        raise failure_of(self._supervisor.casualty or controller)

    async def _obey_signals(self) -> None:
        """The first asks for a checkpoint. Returns on the second."""
        await self.signals.until_asked()
        self._progress.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
        self._supervisor.terminate("controller")
        await self.signals.until_insisted()

    async def _keep_workers(self, sockets: Sockets) -> NoReturn:
        while not (address := self._address()):  # noqa: ASYNC110 - it comes in a file
            await asyncio.sleep(0.05)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._supervisor.keep_workers(self._placements, sockets, address))
            while True:
                with suppress(TimeoutError):
                    self._progress.update(await ask_status(sockets, address))
                await asyncio.sleep(POLL_S)

    def _address(self) -> Address | None:
        controller = self._supervisor.latest.get("controller")
        if (
            controller
            and self._folder.holds_a_run()
            and (info := self._folder.info()).pid == controller.process.pid
        ):
            return Address.parse(info.address)
        return None
