"""Starting role processes again when they die, with back-off and a limit."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from areal_bus.bus.hub import QUERY_PORT
from areal_bus.bus.queries import ask_status
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import Died, Event, Status, Stop
from areal_bus.launch.children import DO_NOT_RESTART, Child
from areal_bus.launch.placement import Placement
from areal_bus.store.folder import RunFolder
from areal_bus.system.signals import StopSignals

_LONGEST_BACKOFF_S = 60.0


class Supervisor:
    def __init__(
        self, config: Config, signals: StopSignals, say: Callable[[str], object], logs: Path | None = None
    ) -> None:
        self.latest: dict[str, Child] = {}
        self.casualty: Child | None = None  # the first worker that we gave up on
        self._config, self._signals, self._say, self._logs = config, signals, say, logs

    def terminate(self, *names: str) -> None:
        for name in names or self.latest:
            if child := self.latest.get(name):
                child.terminate()

    async def keep_controller(self, first_arguments: Sequence[str], bind: Address) -> Child:
        """Returns the last process, once it has ended for good."""
        folder = RunFolder(self._config.output)
        arguments = ["--role", "controller", "--bind", str(bind), *first_arguments]

        async def after_death(child: Child) -> Status | None:
            if not folder.holds_a_run() or (info := folder.info()).pid != child.process.pid:
                return None
            # The same port, for workers to find, and the same settings, even if the user's file changed.
            arguments[3:] = [str(bind.at(info.ports[QUERY_PORT])), "--config", str(folder.config)]
            with suppress(FileNotFoundError):
                return Status.model_validate_json(folder.status.read_text())
            return None

        return await self._keep("controller", arguments, {}, after_death, self._config.recovery.max_restarts)

    async def keep_workers(
        self, placements: Sequence[Placement], sockets: Sockets, address: Address, restart: bool = True
    ) -> list[Child]:
        """Returns when all have ended for good. With `restart`, one that fails for good fails the run."""

        async def tell(event: Event, child: Child) -> Status | None:
            """The controller may be restarting too. After a `Fatal` error it is likely gone for good."""
            patient = restart and child.status != DO_NOT_RESTART
            deadline = time.monotonic() + (self._config.bus.controller_timeout_s if patient else 0)
            while True:
                with suppress(TimeoutError, UserError):
                    return await ask_status(sockets, address, event)
                if self._signals.first or time.monotonic() > deadline:
                    return None
                await asyncio.sleep(self._config.bus.heartbeat_s)

        async def after_death(child: Child) -> Status | None:
            return await tell(Died(host=socket.gethostname(), pid=child.process.pid, how=child.ending), child)

        async def keep(name: str, placement: Placement) -> Child:
            arguments = ["--role", placement.role, "--controller", str(address)]
            limit = self._config.recovery.max_restarts if restart else 0
            child = await self._keep(name, arguments, placement.environment, after_death, limit)
            if child.status and restart and not self._signals.first:
                status = await tell(Stop(error=child.last_words()), child)
                if status and status.error == child.last_words():
                    self.casualty = child
            return child

        numbers: Counter[str] = Counter()
        async with asyncio.TaskGroup() as tasks:
            kept = []
            for placement in placements:
                kept.append(tasks.create_task(keep(f"{placement.role}-{numbers[placement.role]}", placement)))
                numbers[placement.role] += 1
        return [each.result() for each in kept]

    async def _keep(
        self,
        name: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        after_death: Callable[[Child], Awaitable[Status | None]],
        limit: int,
    ) -> Child:
        """Only deaths with no progress between them count towards `limit`."""
        restarts, progress = 0, None
        while True:
            child = self.latest[name] = await Child.start(name, arguments, environment, self._logs)
            await child.watch(self._config.bus)
            if status := await after_death(child) if child.status else None:
                if status.state in ("stopping", "stopped", "failed"):
                    return child
                if progress != (progress := (status.version, status.given_up)):
                    restarts = 0
            if not child.is_worth_restarting or self._signals.first or restarts == limit:
                return child
            pause_s = min(self._config.recovery.backoff_s * 2 ** min(restarts, 20), _LONGEST_BACKOFF_S)
            restarts += 1
            self._say(f"{name} {child.ending}. Starting it again in {pause_s:g} s ({restarts} of {limit}).")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._signals.asked.wait(), pause_s)
                return child


def failure_of(child: Child) -> UserError | RunFailed:
    kind = UserError if child.status == UserError.exit_status else RunFailed
    return kind(child.last_words().removeprefix("controller: "))
