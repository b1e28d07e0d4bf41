"""`areal-bus stop`: by a request if the controller answers, and otherwise by signals."""

import asyncio
import time
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGTERM

import structlog

from areal_bus.bus.keys import read_key
from areal_bus.bus.sockets import Address
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import AskStatus, Status, Stop
from areal_bus.observe.status import ENDED, Target, read_status
from areal_bus.records import State
from areal_bus.store import unrecorded_controller
from areal_bus.store.folder import RunFolder
from areal_bus.system.identity import ProcessIdentity, network_identity

log = structlog.get_logger()
_TERMINATE_AFTER_S = 5.0  # of silence
_KILL_AFTER_S = 20.0  # of further silence
_CLOSING_S = 120.0  # for a run that has ended to let go of its folder, after its trackers have finished
_CHECKPOINT_S = 900.0
_EXIT_S = 20.0
_POLL_S = 0.1


async def stop_at(address: Address, error: str | None) -> Status:
    """Returns once the run has ended."""
    target = Target(None, address)
    try:
        status = await target.ask(Stop(error=error))
        while status.state not in ENDED:
            await asyncio.sleep(_POLL_S)
            status = await target.ask(AskStatus())
    except RunFailed as silence:
        raise RunFailed(
            f"{silence} If the run goes on, give `stop` its folder in place of the address."
        ) from None
    return status


async def stop_in(folder: RunFolder, error: str | None) -> bool:
    """Returns once the run has ended, with whether there was anything to stop."""
    if not folder.has_controller():
        return await _stop_between_controllers(folder)
    if (holder := folder.lock.holder()) and holder.purpose != "controller":
        folder.require_no_controller()
    if not await _ask_until_it_ends(folder, error, _TERMINATE_AFTER_S):
        _terminate(folder)
        has_ended = await _ask_until_it_ends(folder, error, _KILL_AFTER_S)
        if not has_ended and _stored_state(folder) == "stopping" and not _could_be_heard(folder):
            log.info("the controller is stopping, and may be waiting for a checkpoint")
            has_ended = await _ask_until_it_ends(folder, error, _CHECKPOINT_S)
        if not has_ended:
            await _kill(folder)
            return True
    if _has_crashed(folder):
        await _stop_between_controllers(folder)
        raise RunFailed("the controller died while it was stopping. The same command resumes the run.")
    return True


async def _ask_until_it_ends(folder: RunFolder, error: str | None, patience_s: float) -> bool:
    """False if the controller is silent for that long. Each request is a `Stop`, in case it has restarted."""
    target, deadline = Target(folder, None), time.monotonic() + patience_s

    async def ask() -> Status | None:
        # The run's key or its run.json may be lost, and signals need neither.
        with suppress(TimeoutError, RunFailed, UserError, OSError):
            if not target.why_out_of_reach():
                return await target.ask_the_controller(Stop(error=error))
        return None

    asking, has_ended = asyncio.create_task(ask()), False
    try:
        while folder.has_controller():
            if asking.done():
                if (status := asking.result()) and not has_ended:
                    has_ended = status.state in ENDED
                    deadline = time.monotonic() + (_CLOSING_S if has_ended else patience_s)
                asking = asyncio.create_task(ask())
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_S)
    finally:
        asking.cancel()
    return True


def _processes(folder: RunFolder) -> list[ProcessIdentity]:
    """The controller, after its supervisor, which once it has had SIGTERM starts nothing again."""
    if holder := folder.lock.holder():
        return [holder.supervisor, holder.process] if holder.supervisor else [holder.process]
    return unrecorded_controller.on_this_machine(folder.lock.path)


def _may_be_signalled(folder: RunFolder) -> list[ProcessIdentity]:
    """Nobody if the lock file may be a copy, which names the controller of the original."""
    holder = folder.lock.holder()
    return [] if holder and not folder.lock.is_the_file_of(holder) else _processes(folder)


def _could_be_heard(folder: RunFolder) -> bool:
    """Whether its silence means anything. It may be due to a firewall, or to a lost key or run.json."""
    holder = folder.lock.holder()
    try:
        read_key(), folder.info()
    except (UserError, OSError):
        return False
    return not holder or holder.network == network_identity()


def _terminate(folder: RunFolder) -> None:
    log.warning("the controller does not answer, so it is sent SIGTERM")
    reached = [process.send(SIGTERM, SIGCONT) for process in _may_be_signalled(folder)]
    if not any(reached) and (holder := folder.lock.holder()):
        folder.lock.ask_to_stop(holder)


async def _kill(folder: RunFolder) -> None:
    processes = _may_be_signalled(folder)
    if not processes or not processes[-1].send(SIGKILL):
        raise RunFailed(f"the controller does not answer, and cannot be ended from here. {_advice(folder)}")
    log.warning("the controller still does not answer, so it is killed. The run can resume, with a replay")
    await _await_the_end_of(processes)


async def _stop_between_controllers(folder: RunFolder) -> bool:
    """No controller shows a sign of life. But it may be frozen, or its supervisor may start another."""
    if not (holder := folder.lock.holder()):
        return False
    supervisor = holder.supervisor
    if supervisor and folder.lock.is_the_file_of(holder) and supervisor.send(SIGTERM, SIGCONT):
        log.info(f"the controller has died. Its supervisor, {supervisor}, is told not to start it again")
        await _await_the_end_of([supervisor])
        return True
    may_live = any(process.is_alive() is not False for process in _processes(folder))
    if may_live and _has_crashed(folder):
        folder.lock.ask_to_stop(holder)
        raise RunFailed(
            f"the controller has died or is frozen, which cannot be told from here. {_advice(folder)}"
        )
    return False


async def _await_the_end_of(processes: list[ProcessIdentity]) -> None:
    for process in reversed(processes):
        if not await _ends(process) and process.send(SIGKILL) and not await _ends(process):
            raise RunFailed(f"{process} does not end even on SIGKILL. Check the run folder's file system.")


async def _ends(process: ProcessIdentity) -> bool:
    for _ in range(round(_EXIT_S / _POLL_S)):
        if not process.is_alive():
            return True
        await asyncio.sleep(_POLL_S)
    return False


def _advice(folder: RunFolder) -> str:
    processes = _processes(folder)
    where = (
        f"It was {processes[-1]}. Run this command there" if processes else "Run this command on its machine"
    )
    return f"{where}, as the user who started it, or cancel its job."


def _has_crashed(folder: RunFolder) -> bool:
    return _stored_state(folder) in ("running", "stopping")


def _stored_state(folder: RunFolder) -> State | None:
    try:
        return read_status(folder).state
    except (UserError, RunFailed):
        return None
