"""Restarting role processes when they die, with back-off and a limit."""

import asyncio
import signal
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from areal_bus.bus.hub import QUERY_PORT
from areal_bus.bus.queries import ask_status
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.config.schema import Config
from areal_bus.controller.resuming import RESTARTED
from areal_bus.errors import Fatal, UserError
from areal_bus.events import Died, Event, RunEnded, Status, Stop
from areal_bus.launch.children import DO_NOT_RESTART, Child
from areal_bus.launch.ending import controllers_info, grace_s, hear_the_end, is_running, until_unresponsive
from areal_bus.launch.placement import Placement
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.system.devices import BORROWS_A_DEVICE
from areal_bus.system.processes import REPLACES_A_DEAD_PROCESS
from areal_bus.system.signals import StopSignals
from areal_bus.system.threads import for_ever, race

_LONGEST_BACKOFF_S = 60.0
_OWN_EXIT_S = 2.0  # a stuck role usually ends itself, and then prints where it was stuck


class Supervisor:
    def __init__(
        self, config: Config, signals: StopSignals, say: Callable[[str], object], logs: Path | None = None
    ) -> None:
        self.latest: dict[str, Child] = {}
        self.failed_worker: Child | None = None  # the first worker that we gave up on
        self.run_ended: RunEnded | None = None
        self._has_ended = asyncio.Event()
        self.address: Address | None = None  # the controller's, once it listens
        self._config, self._signals, self._say, self._logs = config, signals, say, logs

    def terminate(self, *names: str) -> None:
        for name in names or self.latest:
            if child := self.latest.get(name):
                child.terminate()

    async def supervise_controller(self, first_arguments: Sequence[str], bind: Address) -> Child:
        """Run the controller until it will not be restarted again, and return its last process."""
        folder = RunFolder(self._config.output)
        arguments = ["--role", "controller", "--bind", str(bind), *first_arguments]
        environment: dict[str, str] = {}
        run: RunInfo | None = None
        is_a_resume = folder.holds_a_run()

        def find_the_run() -> bool:
            nonlocal run
            child = self.latest.get("controller")
            if not child or not (info := controllers_info(folder, child.process.pid)):
                return False
            run, self.address = info, Address.parse(info.address)
            # The same port, for workers to find, and the same settings, even if the user's file changed.
            arguments[3:] = [str(bind.at(info.ports[QUERY_PORT])), "--config", str(folder.config)]
            return True

        async def wait_for_the_run() -> None:
            while not find_the_run():  # noqa: ASYNC110 - it comes in a file
                await asyncio.sleep(0.05)

        async def after_death(_: Child) -> Status | None:
            with suppress(OSError, ValueError):
                return Status.model_validate_json(folder.status.read_bytes()) if find_the_run() else None
            return None

        def before_restart() -> None:
            if run or is_a_resume:
                require_the_run(folder, run.id if run else None)
            if run:
                environment[RESTARTED] = "1"

        limit = self._config.recovery.max_restarts
        supervising = self._supervise(
            "controller", arguments, environment, after_death, limit, before_restart
        )
        return await race(supervising, for_ever(wait_for_the_run()))

    async def supervise_workers(
        self,
        placements: Sequence[Placement],
        sockets: Sockets,
        address: Address,
        restart: bool = True,
        others: Callable[[], Coroutine[Any, Any, list[Child]]] | None = None,
    ) -> list[Child]:
        """Run the workers until none will be restarted. With `restart`, giving up on one fails the run.

        `others` runs beside them, and starts workers of its own with `supervise_worker`.
        """
        self.address = address

        async def supervise(name: str, placement: Placement) -> Child:
            child = await self.supervise_worker(name, placement, sockets, restart)
            if restart:
                await self.fail_the_run_for(child, sockets)
            return child

        numbers: Counter[str] = Counter()
        async with asyncio.TaskGroup() as tasks:
            listening, supervising = tasks.create_task(self._end_with_the_run(sockets, address)), []
            for placement in placements:
                name = f"{placement.role}-{numbers[placement.role]}"
                supervising.append(tasks.create_task(supervise(name, placement)))
                numbers[placement.role] += 1
            children = await others() if others else []
            children += [await task for task in supervising]
            listening.cancel()
        return children

    async def supervise_worker(
        self,
        name: str,
        placement: Placement,
        sockets: Sockets,
        restart: bool,
        retired: asyncio.Event | None = None,
        borrows: bool = False,
    ) -> Child:
        """Returns its last process. Setting `retired` ends it in order, which is no death."""

        async def after_death(child: Child) -> Status | None:
            died = Died(host=socket.gethostname(), pid=child.process.pid, how=child.ending)
            return await self._report(died, sockets, restart and child.status != DO_NOT_RESTART)

        arguments = ["--role", placement.role, "--controller", str(self.address)]
        environment = placement.environment | ({BORROWS_A_DEVICE: "1"} if borrows else {})
        limit = self._config.recovery.max_restarts if restart else 0
        return await self._supervise(name, arguments, environment, after_death, limit, retired=retired)

    async def fail_the_run_for(self, child: Child, sockets: Sockets) -> None:
        """Unless it ended well, or the run is ending anyway."""
        if child.status and not self.is_ending:
            error = child.failure_message()
            status = await self._report(Stop(error=error), sockets, child.status != DO_NOT_RESTART)
            if status and status.error == error:
                self.failed_worker = child

    async def _report(self, event: Event, sockets: Sockets, keeps_trying: bool) -> Status | None:
        """Retry, as the controller may be restarting too. After a `Fatal` error it is probably gone."""
        assert self.address
        deadline = time.monotonic() + (self._config.bus.controller_timeout_s if keeps_trying else 0)
        while True:
            with suppress(TimeoutError, UserError):
                return await ask_status(sockets, self.address, event)
            if self.is_ending or time.monotonic() > deadline:
                return None
            await asyncio.sleep(self._config.bus.heartbeat_s)

    @property
    def is_ending(self) -> bool:
        return bool(self._signals.first or self.run_ended)

    async def until_ending(self) -> None:
        await race(self._signals.requested.wait(), self._has_ended.wait())

    async def _end_with_the_run(self, sockets: Sockets, address: Address) -> None:
        self.run_ended = await hear_the_end(sockets, address, self._config.bus.heartbeat_s)
        self._has_ended.set()
        await asyncio.sleep(grace_s(self._config))
        for name, child in self.latest.items():
            if name != "controller":
                self._kill(child, "did not end with the run")

    async def _until_the_run_has_ended(self) -> bool:
        await self._has_ended.wait()
        return False

    async def _kill_if_it_will_not_stop(self, child: Child) -> NoReturn:
        await child.told_to_stop.wait()
        await until_unresponsive(self._config, lambda: self.address, child.process.pid)
        await asyncio.sleep(_OWN_EXIT_S)
        self._kill(child, "did not stop when told to")
        await for_ever()

    def _kill(self, child: Child, because: str) -> None:
        if child.process.returncode is None:
            child.kill(because)
            self._say(f"{child.name} {child.ending}.")

    async def _supervise(
        self,
        name: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        after_death: Callable[[Child], Awaitable[Status | None]],
        limit: int,
        before_restart: Callable[[], None] = lambda: None,
        retired: asyncio.Event | None = None,
    ) -> Child:
        """Only deaths with no progress between them count towards `limit`."""
        retired = retired or asyncio.Event()

        def is_over() -> bool:
            return bool(self._signals.first or retired.is_set() or (self.run_ended and name != "controller"))

        async def terminate_when_retired(child: Child) -> NoReturn:
            await retired.wait()
            child.terminate()
            await for_ever()

        restarts, progress = 0, None
        while True:
            given = {**environment, REPLACES_A_DEAD_PROCESS: "1"} if restarts else environment
            child = self.latest[name] = await Child.start(name, arguments, given, self._logs)
            if self._signals.first:  # it came while the child was starting
                child.terminate()
            watching = child.watch(self._config.bus), self._kill_if_it_will_not_stop(child)
            await race(*watching, terminate_when_retired(child))
            if retired.is_set() and child.status == 128 + signal.SIGTERM:  # it has said goodbye
                return child
            if not child.status and name != "controller" and not is_over():
                child.left_early = await race(is_running(self.address), self._until_the_run_has_ended())
            if child.status and (status := await after_death(child)):
                if status.state in ("stopping", "stopped", "failed"):
                    return child
                if status.state == "finished" and name != "controller":  # a controller says so again
                    self.run_ended = RunEnded(state=status.state, error=None)
                reached = status.version, status.given_up, status.excused_deaths
                if progress != reached:
                    restarts, progress = 0, reached
            if not child.should_restart or is_over() or restarts == limit:
                return child
            before_restart()
            pause_s = min(self._config.recovery.backoff_s * 2 ** min(restarts, 20), _LONGEST_BACKOFF_S)
            restarts += 1
            if child.error and self._logs:  # or its output has been shown already
                self._say(child.failure_message())
            self._say(f"{name} {child.ending}. Starting it again in {pause_s:g} s ({restarts} of {limit}).")
            with suppress(TimeoutError):
                await asyncio.wait_for(race(self._signals.requested.wait(), retired.wait()), pause_s)
            if is_over():
                return child
            before_restart()


def require_the_run(folder: RunFolder, run_id: str | None = None) -> None:
    """A controller that came back to no run would start an empty one."""
    if not folder.holds_a_run() or run_id not in (None, folder.info().id):
        raise Fatal(
            f"the run folder {folder.path} has been moved or deleted, so the controller is not started "
            "again. To resume a run that was moved, set output to its new place."
        )
