"""Reaching a run by its folder or address, and reading its status."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple, Self

import structlog

from areal_bus.bus.codec import ANY_RUN
from areal_bus.bus.keys import read_key
from areal_bus.bus.queries import ask_status
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import AskStatus, Event, Status
from areal_bus.store.folder import RunFolder
from areal_bus.system.identity import network_identity

ENDED = ("stopped", "finished", "failed", "crashed")
_RESTART_WAIT_S = 90.0  # longer than a supervisor's longest pause
_START_S = 20.0  # for a run that was started a moment ago to read its inputs
log = structlog.get_logger()


class Target(NamedTuple):
    """The RUN argument of a command: a run folder, a controller's address, or both."""

    folder: RunFolder | None
    given_address: Address | None

    @classmethod
    def parse(cls, run: str, await_a_start: bool = False) -> Self:
        if "://" in run:
            return cls(None, Address.parse(run))
        if await_a_start:
            _await_a_start(run)
        return cls(RunFolder.existing(run), None)

    @property
    def address(self) -> Address:
        if self.given_address:
            return self.given_address
        assert self.folder
        if not (recorded := self.folder.info().address) or _has_its_originals_address(self.folder):
            raise RunFailed(f"{self.folder.path}: its controller is still starting. Try again.")
        return Address.parse(recorded)

    async def ask(self, query: Event) -> Status:
        """The controller's reply if it is alive, and otherwise the status stored in the run folder."""
        folder = self.folder
        if not folder or folder.has_controller():
            if folder and (reason := self.why_out_of_reach()):
                status = read_status(folder)
                return status.model_copy(update={"warnings": [*status.warnings, reason]})
            try:
                return await self.ask_the_controller(query)
            except TimeoutError:
                if not folder:
                    raise RunFailed(f"no controller answers at {self.address}.") from None
                if folder.has_controller():
                    raise RunFailed(
                        f"no controller answers at {self.address}, though one holds the run's lock. It is "
                        "frozen, or out of this machine's reach. `areal-bus stop` ends it."
                    ) from None
        return stored_status(folder)

    async def ask_the_controller(self, query: Event) -> Status:
        with Sockets(read_key()) as sockets:
            run = self.folder.info().id if self.folder else ANY_RUN
            return await ask_status(sockets, self.address, query, run=run)

    def why_out_of_reach(self) -> str | None:
        if not self.folder or not (holder := self.folder.lock.holder()):
            return None
        if holder.purpose != "controller":
            return f"`{holder.purpose}` is at work on this folder, as {holder.process}."
        if holder.network != network_identity() and self.address.is_loopback:
            return f"its controller listens only on {holder.process.host}, so this is as of its last step."
        return None


def _has_its_originals_address(folder: RunFolder) -> bool:
    """A copy of a run has the same id, and the same address until its own controller listens."""
    with suppress(OSError, UserError, RunFailed):
        original = RunFolder(read_status(folder).output)
        is_a_copy = not folder.path.samefile(original.path)
        return is_a_copy and original.info().address == folder.info().address and original.has_controller()
    return False


def _await_a_start(run: str) -> None:
    if (status := RunFolder(Path(run).expanduser()).status).exists():
        return
    log.info(f"{run} holds no run yet. Waiting {_START_S:g} s for one to start")
    deadline = time.monotonic() + _START_S
    while not status.exists() and time.monotonic() < deadline:
        time.sleep(0.1)


def stored_status(folder: RunFolder, may_be_live: bool = False) -> Status:
    status = read_status(folder)
    if status.state in ENDED or (may_be_live and folder.has_controller()):
        return status
    return status.model_copy(update={"state": "crashed", "waiting_for": None, "workers": []})


def read_status(folder: RunFolder) -> Status:
    try:
        return Status.model_validate_json(folder.status.read_bytes())
    except FileNotFoundError:
        if not folder.numbered("weights") and not folder.numbered("checkpoints"):
            raise RunFailed(f"{folder.path}: the run ended before it began. See its logs.") from None
        fault = "missing"
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    except ValueError:
        fault = "damaged"
    raise UserError(f"{folder.status}: {fault}. Run: areal-bus repair {quote(str(folder.path))}")


async def statuses(target: Target) -> AsyncIterator[Status]:
    """Yield the status twice a second until the run ends. A controller that dies gets time to restart."""
    status = await target.ask(AskStatus())
    yield status
    folder, heard_at = RunFolder(status.output), time.monotonic()
    if folder.holds_a_run() and folder.info().ports == status.ports:
        target = Target(folder, target.given_address)  # the folder can tell how the run ended
    is_over = status.state in ENDED
    while not is_over:
        await asyncio.sleep(0.5)
        try:
            status = await target.ask(AskStatus())
        except RunFailed:
            if time.monotonic() - heard_at > _RESTART_WAIT_S:
                raise
            status = status.model_copy(update={"waiting_for": "the controller, which does not answer"})
        else:
            heard_at = heard_at if status.state == "crashed" else time.monotonic()
        yield status
        may_restart = status.state == "crashed" and time.monotonic() - heard_at <= _RESTART_WAIT_S
        is_over = status.state in ENDED and not may_restart
