"""`areal-bus train`: all four roles on this machine, watched over until the run ends."""

import asyncio
import signal
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from areal_bus.background import race
from areal_bus.bus.door import ask_status
from areal_bus.bus.events import Died, Status, Stop
from areal_bus.bus.keys import ensure_key
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch.children import GRACE_S, Child, Children
from areal_bus.launch.devices import Placement
from areal_bus.observe.progress import Progress
from areal_bus.observe.status import stored_status
from areal_bus.store.folder import RunFolder

POLL_S = 0.25
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class LocalRun:
    def __init__(self, folder: RunFolder, placements: Sequence[Placement], progress: Progress) -> None:
        self.interrupted_by: signal.Signals | None = None
        self._folder = folder
        self._placements = placements
        self._progress = progress
        self._children = Children(folder.logs)
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        self._casualty: Child | None = None

    async def run(self, config_arguments: Sequence[str]) -> Status | None:
        """The run's last status, or None if it was interrupted before it could stop in order."""
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # honour nohup
                asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        self._folder.create()
        with Sockets(ensure_key()) as sockets:
            async with self._children as children:
                controller = await children.start(
                    "controller", ["--role", "controller", *config_arguments], {}
                )
                await race(
                    controller.process.wait(),
                    self._obey_signals(controller),
                    self._watch(controller, sockets),
                )
                exit_status = controller.process.returncode
                if exit_status == 0:
                    await children.wait_for_all(GRACE_S)
        self._progress.catch_up()
        if exit_status == 0:
            return stored_status(self._folder)
        if self.interrupted_by and (exit_status is None or exit_status < 0):
            return None
        culprit = self._casualty or controller
        kind = UserError if culprit.process.returncode == UserError.exit_status else RunFailed
        raise kind(culprit.last_words().removeprefix("controller: "))

    async def _obey_signals(self, controller: Child) -> int:
        """The first asks for a checkpoint. Returns on the second."""
        self.interrupted_by = await self._signals.get()
        self._progress.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
        with suppress(ProcessLookupError):
            controller.process.terminate()
        return await self._signals.get()

    async def _watch(self, controller: Child, sockets: Sockets) -> NoReturn:
        folder = self._folder
        while not folder.holds_a_run() or folder.info().pid != controller.process.pid:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        address = Address.parse(folder.info().address)
        await self._start_workers(address)
        while True:
            with suppress(TimeoutError):
                status = await ask_status(sockets, address)
                dead = [child for child in self._children.all if child.process.returncode]
                if dead and status.state == "running":
                    self._casualty = dead[0]
                    await ask_status(sockets, address, Stop(error=dead[0].last_words()))
                    await ask_status(
                        sockets, address, Died(host=socket.gethostname(), pid=dead[0].process.pid)
                    )
                self._progress.update(status)
            await asyncio.sleep(POLL_S)

    async def _start_workers(self, address: Address) -> None:
        started: Counter[str] = Counter()
        for placement in self._placements:
            role, environment = placement.role, placement.environment
            arguments = ["--role", role, "--controller", str(address)]
            await self._children.start(f"{role}-{started[role]}", arguments, environment)
            started[role] += 1
