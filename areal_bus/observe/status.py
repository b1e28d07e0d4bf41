"""Reaching a run by its folder or address: `status` and `stop`."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple, Self

from areal_bus.bus.codec import ANY_RUN
from areal_bus.bus.door import ask_status
from areal_bus.bus.events import AskStatus, Event, Status, Stop
from areal_bus.bus.keys import read_key
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.errors import RunFailed
from areal_bus.store.folder import RunFolder

ENDED = ("stopped", "finished", "failed", "crashed")


class Target(NamedTuple):
    """What a user means by RUN."""

    folder: RunFolder | None
    given_address: Address | None

    @classmethod
    def parse(cls, run: str) -> Self:
        return cls(None, Address.parse(run)) if "://" in run else cls(RunFolder.existing(run), None)

    @property
    def address(self) -> Address:
        if self.folder:
            if not (recorded := self.folder.info().address):
                raise RunFailed(f"{self.folder.path}: its controller is still starting. Try again.")
            return Address.parse(recorded)
        assert self.given_address
        return self.given_address

    async def ask(self, question: Event) -> Status:
        """From the controller if it lives, and otherwise as the run left it."""
        folder = self.folder
        if not folder or folder.has_controller():
            try:
                with Sockets(read_key()) as sockets:
                    run = folder.info().id if folder else ANY_RUN
                    return await ask_status(sockets, self.address, question, run=run)
            except TimeoutError:
                if not folder or folder.has_controller():
                    raise RunFailed(f"no controller answers at {self.address}.") from None
        return stored_status(folder)


def stored_status(folder: RunFolder) -> Status:
    if not folder.status.exists():
        raise RunFailed(f"{folder.path}: the run ended before it began. See its logs.")
    status = Status.model_validate_json(folder.status.read_text())
    if status.state in ENDED:
        return status
    return status.model_copy(update={"state": "crashed", "waiting_for": None, "workers": []})


async def stop_run(target: Target, error: str | None) -> Status:
    """Returns once the run has ended."""
    status = await target.ask(Stop(error=error))
    was_live = status.state not in ENDED
    while target.folder.has_controller() if target.folder else status.state not in ENDED:
        await asyncio.sleep(0.1)
        if not target.folder:
            status = await target.ask(AskStatus())
    status = stored_status(target.folder) if target.folder else status
    if was_live and status.state == "crashed":
        raise RunFailed("the controller died while it was stopping. The same command resumes the run.")
    return status


def status_lines(status: Status) -> Iterator[str]:
    yield f"{status.output}: {status.state}, version {status.version} of {status.steps}"
    if status.error:
        yield f"error: {status.error}"
    if status.waiting_for:
        yield f"waiting for {status.waiting_for}"
    if status.workers:
        yield f"groups: {status.running_groups} running, {status.ready_groups} ready"
        yield f"trainer ranks: {status.ranks_joined} of {status.ranks} have joined"
        rows = [["ROLE", "HOST", "PID", "DEVICE", "VERSION", "LOAD", "HEARD"]]
        for each in status.workers:
            version = "loading" if not each.ready else "-" if each.version is None else each.version
            cells = each.role, each.host, each.pid, each.device, version, each.load, f"{each.silent_s} s ago"
            rows.append([str(cell) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
