"""`areal-bus run`: this process as one role."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Annotated, Any

import structlog
import typer
import uvloop

from areal_bus.bus.keys import key_file, read_key
from areal_bus.bus.link import Link
from areal_bus.bus.queries import ask_until_answered
from areal_bus.bus.registry import local_controller
from areal_bus.bus.sockets import LOOPBACK, Address, Sockets
from areal_bus.cli.arguments import Overrides, already_finished
from areal_bus.cli.fewest_ranks import with_fewest_ranks
from areal_bus.config.load import load_config
from areal_bus.config.schema import BusConfig, Config
from areal_bus.controller.resuming import RESTARTED, gather_inputs, prepare_resume
from areal_bus.errors import Fatal, RunFailed, StartOver, UserError, describe, first_cause
from areal_bus.events import AskConfig, Settings
from areal_bus.inputs import Inputs
from areal_bus.launch.children import DO_NOT_RESTART, SUPERVISED, Child
from areal_bus.launch.ending import controllers_address, exit_if_a_stop_hangs
from areal_bus.launch.movable import DeviceSupervisor
from areal_bus.launch.placement import MovableDevices, Placement, gpus_for_one, gpus_per_process
from areal_bus.launch.supervisor import Supervisor, require_the_run
from areal_bus.records import Role
from areal_bus.store.folder import RunFolder
from areal_bus.system.devices import (
    cores,
    given_threads,
    keep_freed_memory,
    select_gpus,
    set_aside_cpus,
    use_expandable_segments,
    visible_gpus,
)
from areal_bus.system.processes import exit_if_loop_hangs, kill_descendants_at_exit, python_module, start_over
from areal_bus.system.signals import StopSignals
from areal_bus.system.threads import race

log = structlog.get_logger()


def role_main(role: Role) -> Callable[..., Coroutine[Any, Any, None]]:
    main: Callable[..., Coroutine[Any, Any, None]] = entry_points(group="areal_bus.roles")[role].load()
    return main


async def run_controller(inputs: Inputs, bind: Address) -> int | None:
    signals = StopSignals()
    address = partial(controllers_address, RunFolder(inputs.config.output), os.getpid())
    status = DO_NOT_RESTART if SUPERVISED in os.environ else RunFailed.exit_status
    exit_if_a_stop_hangs(signals, inputs.config, address, status)
    kill_descendants_at_exit()
    controller = role_main("controller")(inputs, bind, signals.requested)
    return await race(signals.until_forced(), controller, exit_if_loop_hangs(inputs.config.bus.stall_s))


async def supervise_controller(config: Config, arguments: Sequence[str], bind: Address) -> int:
    signals = StopSignals()
    supervisor = Supervisor(config, signals, log.warning)

    async def supervise() -> int:
        return _exit_status(await supervisor.supervise_controller(arguments, bind))

    return await race(supervise(), _forward_signals(signals, supervisor))


async def run_worker(
    role: Role,
    gpus: str | None,
    workers: int,
    controller: Address | None,
    restart: bool,
    movable: int | None = None,
) -> int:
    """Run one worker in this process, or supervise several. `gpus` is the text of --gpus."""
    visible = [] if role == "reward" or gpus == "none" else visible_gpus()
    chosen = None if gpus is None else select_gpus(gpus, visible)
    if workers > 1 and (chosen or (chosen is None and visible)):
        raise UserError("--workers is for CPUs. Add --gpus none, or let --gpus say how many start.")

    signals = StopSignals()
    found: tuple[Address, Config] | int = await race(_find_the_run(controller), signals.until_requested())
    if isinstance(found, int):
        return found
    address, config = found
    default = visible[: gpus_for_one(role, config)]
    own = default if chosen is None else chosen
    devices = None if movable is None else _movable_devices(config, movable, own, workers)
    gpu_lists = [] if devices else gpus_per_process(role, config, own) or [[]] * workers
    if len(gpu_lists) == 1 and not restart:
        exit_if_a_stop_hangs(signals, config, lambda: address, RunFailed.exit_status)
        kill_descendants_at_exit()
        return await _work(role, gpu_lists[0], address, signals)
    threads = given_threads() or max(cores() // max(len(gpu_lists), 1), 1)
    supervisor = Supervisor(config, signals, log.warning)

    async def supervise() -> int:
        with Sockets(read_key()) as sockets:
            placements = [Placement(role, own_gpus, threads) for own_gpus in gpu_lists]
            others = DeviceSupervisor(devices, config, supervisor, sockets, address).run if devices else None
            children = await supervisor.supervise_workers(placements, sockets, address, restart, others)
        if restart and not signals.first and supervisor.run_ended and supervisor.run_ended.state != "failed":
            return 0  # a worker that died at the very end was no longer needed
        return max(map(_exit_status, children), default=signals.exit_status or RunFailed.exit_status)

    return await race(supervise(), _forward_signals(signals, supervisor))


def _movable_devices(config: Config, first: int, gpus: Sequence[str], workers: int) -> MovableDevices:
    if not config.cluster.rebalance:
        raise UserError("--movable needs cluster.rebalance=true in the controller's settings.")
    if len(gpus) >= (size := gpus_for_one("generator", config)):
        gpus_per_process("generator", config, gpus[:size])  # which checks the engine
    number = len(gpus) or workers
    threads = given_threads() or max(cores() // number, 1)
    return with_fewest_ranks(MovableDevices(first, number, gpus, threads), config)


async def _find_the_run(given: Address | None) -> tuple[Address, Config]:
    """Roles start in any order, so wait for the controller, and for the key that it creates."""
    max_wait_s = BusConfig().controller_timeout_s
    deadline, logged = time.monotonic() + max_wait_s, None
    while not ((address := given or local_controller()) and key_file().exists()):
        missing = f"the bus key at {key_file()}" if address else "a controller on this machine"
        if missing != logged:
            log.info(f"waiting for {missing}")
            logged = missing
        if time.monotonic() > deadline:
            raise Fatal(f"gave up waiting for {missing} after {max_wait_s:g} s.")
        await asyncio.sleep(0.2)
    with Sockets(read_key()) as sockets:
        reply = await ask_until_answered(sockets, address, AskConfig(), max_wait_s)
    assert isinstance(reply.event, Settings)
    return address, Config.model_validate_json(reply.event.config_json)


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
        await race(role_main(role)(link), exit_if_loop_hangs(link.config.bus.stall_s))
        return 0

    async def stop_on_signals() -> int:
        await signals.until_requested()
        if role == "trainer" and link and link.is_ready:
            log.info("leaving after this step, with a checkpoint")
            link.leaving = True
            link.send_heartbeat()
            await signals.until_forced()
        elif link and link.hand_over:
            await race(link.hand_over(), signals.until_forced())
        return signals.exit_status

    try:
        with Sockets(read_key()) as sockets:
            return await race(serve(sockets), stop_on_signals())
    except Exception as error:
        if not isinstance(first_cause(error), StartOver):
            raise
        if signals.first:
            return signals.exit_status
        log.warning("starting over", reason=describe(error))
        start_over(python_module("areal_bus", "run", "--role", role, "--controller", str(address)))


async def _forward_signals(signals: StopSignals, supervisor: Supervisor) -> int:
    await signals.until_requested()
    supervisor.terminate()
    return await signals.until_forced()


def _exit_status(child: Child) -> int:
    if child.status == DO_NOT_RESTART:
        return RunFailed.exit_status
    return 128 - child.status if child.status < 0 else child.status


def run(
    role: Annotated[Role, typer.Option(help="The role that this process takes in the run.")],
    overrides: Overrides = None,
    config: Annotated[str | None, typer.Option(help="For the controller: a YAML file or a recipe.")] = None,
    bind: Annotated[
        str | None,
        typer.Option(help="For the controller: listen at tcp://HOST:PORT. Default: a free loopback port."),
    ] = None,
    controller: Annotated[
        str | None,
        typer.Option(
            envvar="AREAL_BUS_CONTROLLER", help="For a worker: tcp://HOST:PORT. Default: the local run."
        ),
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(help="GPUs to use, such as 0-3, 0,2 or none. Default: the first, if any.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="How many processes to start, on CPUs.")] = 1,
    reward_cpus: Annotated[
        int, typer.Option(min=0, help="Reserve this many of the machine's CPUs for reward workers.")
    ] = 0,
    restart: Annotated[bool, typer.Option("--restart", help="Restart it if it dies or freezes.")] = False,
    movable: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Let cluster.rebalance choose each device's role. The nodes before this one have N devices.",
        ),
    ] = None,
) -> None:
    """Start one role of a run by hand. Roles may start in any order."""
    if gpus and role in ("controller", "reward"):
        raise UserError(f"--gpus is for generators, teachers and the trainer, not for the {role} role.")
    if movable is not None and not (restart and role in ("generator", "trainer")):
        raise UserError("--movable goes with --restart, and with --role generator or --role trainer.")
    set_aside_cpus(role, reward_cpus)
    if role == "controller":
        if workers > 1:
            raise UserError("a run has one controller, so it takes no --workers.")
        if not config:
            raise UserError("the controller needs --config, with a YAML file or the name of a recipe.")
        address, settings = Address.parse(bind) if bind else LOOPBACK, load_config(config, overrides or [])
        folder = RunFolder(settings.output)
        folder.require_no_controller()
        prepare_resume(settings, deep=SUPERVISED not in os.environ)  # a supervisor has done the slow checks
        if restart:
            arguments = ["--config", config, "--", *(overrides or [])]
            raise typer.Exit(uvloop.run(supervise_controller(settings, arguments, address)))
        held_a_run = folder.holds_a_run() or RESTARTED in os.environ
        inputs = gather_inputs(settings)
        if held_a_run:
            require_the_run(folder)
        status = None if already_finished(inputs.config) else uvloop.run(run_controller(inputs, address))
        raise typer.Exit(status or 0)
    if config or bind or overrides:
        raise UserError(
            f"--config, --bind and settings go to the controller, which passes them to each {role}."
        )
    found_at = Address.parse(controller) if controller else None
    raise typer.Exit(uvloop.run(run_worker(role, gpus, workers, found_at, restart, movable)))
