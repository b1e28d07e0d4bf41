"""`areal-bus run`: this process as one role."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from importlib.metadata import entry_points
from typing import Any

import structlog

from areal_bus.background import race
from areal_bus.bus.door import ask_until_answered
from areal_bus.bus.events import AskConfig, Settings
from areal_bus.bus.keys import key_file, read_key
from areal_bus.bus.link import Link
from areal_bus.bus.registry import local_controller
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.config.schema import BusConfig, Config
from areal_bus.errors import Fatal, RunFailed, StartOver, UserError, describe, first_cause
from areal_bus.launch.children import DO_NOT_RESTART, Child
from areal_bus.launch.devices import (
    cores,
    given_threads,
    keep_freed_memory,
    select_gpus,
    use_expandable_segments,
    visible_gpus,
)
from areal_bus.launch.lifetime import exit_if_wedged, python_module, start_over
from areal_bus.launch.placement import Placement, gpus_per_process
from areal_bus.launch.preflight import Inputs
from areal_bus.launch.signals import StopSignals
from areal_bus.launch.supervisor import Supervisor
from areal_bus.records import Role

log = structlog.get_logger()


def role_main(role: Role) -> Callable[..., Coroutine[Any, Any, None]]:
    main: Callable[..., Coroutine[Any, Any, None]] = entry_points(group="areal_bus.roles")[role].load()
    return main


async def run_controller(inputs: Inputs, bind: Address) -> int:
    signals = StopSignals()

    async def serve() -> int:
        await role_main("controller")(inputs, bind, signals.asked)
        return 0

    return await race(signals.until_insisted(), serve(), exit_if_wedged(inputs.config.bus.stall_s))


async def keep_controller(config: Config, arguments: Sequence[str], bind: Address) -> int:
    signals = StopSignals()
    supervisor = Supervisor(config, signals, log.warning)

    async def keep() -> int:
        return _exit_status(await supervisor.keep_controller(arguments, bind))

    return await race(keep(), _pass_on(signals, supervisor))


async def run_worker(
    role: Role, gpus: str | None, workers: int, controller: Address | None, restart: bool
) -> int:
    """`gpus` is as the user gave it. On CPUs, `workers` processes start."""
    visible = [] if role == "reward" or gpus == "none" else visible_gpus()
    chosen = None if gpus is None else select_gpus(gpus, visible)
    if workers > 1 and (chosen or (chosen is None and visible)):
        raise UserError("--workers is for CPUs. Add --gpus none, or let --gpus say how many start.")

    signals = StopSignals()
    found: tuple[Address, Config] | int = await race(_find_the_run(controller), signals.until_asked())
    if isinstance(found, int):
        return found
    address, config = found
    default = visible[: config.generator.tensor_parallel if role == "generator" else 1]
    shares = gpus_per_process(role, config, default if chosen is None else chosen) or [[]] * workers
    if len(shares) == 1 and not restart:
        return await _work(role, shares[0], address, signals)
    threads = given_threads() or max(cores() // len(shares), 1)
    supervisor = Supervisor(config, signals, log.warning)

    async def keep() -> int:
        with Sockets(read_key()) as sockets:
            placements = [Placement(role, share, threads) for share in shares]
            return max(
                map(_exit_status, await supervisor.keep_workers(placements, sockets, address, restart))
            )

    return await race(keep(), _pass_on(signals, supervisor))


async def _find_the_run(given: Address | None) -> tuple[Address, Config]:
    address = await _find_controller(given)
    with Sockets(read_key()) as sockets:
        answer = await ask_until_answered(sockets, address, AskConfig(), BusConfig().controller_timeout_s)
    assert isinstance(answer.event, Settings)
    return address, Config.model_validate_json(answer.event.config_json)


async def _work(role: Role, gpus: Sequence[str], address: Address, signals: StopSignals) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads starve the other roles
    if role == "trainer" and gpus:
        use_expandable_segments()
    elif role == "trainer":
        keep_freed_memory()
    link: Link | None = None

    async def serve(sockets: Sockets) -> int:
        nonlocal link
        link = await Link.join(sockets, address, role, f"cuda:{','.join(gpus)}" if gpus else "cpu")
        await race(role_main(role)(link), exit_if_wedged(link.config.bus.stall_s))
        return 0

    async def obey_signals() -> int:
        await signals.until_asked()
        if role == "trainer" and link and link.is_ready:
            log.info("leaving after this step, with a checkpoint")
            link.leaving = True
            link.beat()
            await signals.until_insisted()
        return signals.exit_status

    try:
        with Sockets(read_key()) as sockets:
            return await race(serve(sockets), obey_signals())
    except Exception as error:
        if not isinstance(first_cause(error), StartOver):
            raise
        if signals.first:
            return signals.exit_status
        log.warning("starting over", reason=describe(error))
        start_over(python_module("areal_bus", "run", "--role", role, "--controller", str(address)))


async def _pass_on(signals: StopSignals, supervisor: Supervisor) -> int:
    await signals.until_asked()
    supervisor.terminate()
    return await signals.until_insisted()


def _exit_status(child: Child) -> int:
    if child.status == DO_NOT_RESTART:
        return RunFailed.exit_status
    return 128 - child.status if child.status < 0 else child.status


async def _find_controller(given: Address | None) -> Address:
    """Roles start in any order, so neither the controller nor the key that it makes need be there yet."""
    patience_s = BusConfig().controller_timeout_s
    deadline, said = time.monotonic() + patience_s, None
    while not ((address := given or local_controller()) and key_file().exists()):
        missing = f"the bus key at {key_file()}" if address else "a controller on this machine"
        if said != (said := missing):
            log.info(f"waiting for {missing}")
        if time.monotonic() > deadline:
            raise Fatal(f"gave up waiting for {missing} after {patience_s:g} s.")
        await asyncio.sleep(0.2)
    return address
