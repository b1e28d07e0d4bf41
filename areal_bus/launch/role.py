"""`areal-bus run`: this process as one role."""

import asyncio
import os
import signal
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
from areal_bus.errors import RunFailed, StartOver, UserError, describe
from areal_bus.launch.children import Children
from areal_bus.launch.devices import Placement, cores, gpus_per_process, select_gpus, visible_gpus
from areal_bus.launch.lifetime import python_module, start_over
from areal_bus.launch.preflight import Inputs
from areal_bus.records import Role

log = structlog.get_logger()


def role_main(role: Role) -> Callable[..., Coroutine[Any, Any, None]]:
    main: Callable[..., Coroutine[Any, Any, None]] = entry_points(group="areal_bus.roles")[role].load()
    return main


async def run_controller(inputs: Inputs, bind: Address) -> int:
    stop_requested = asyncio.Event()

    async def obey_signals() -> int:
        await _next_signal()
        stop_requested.set()
        return await _next_signal()

    async def serve() -> int:
        await role_main("controller")(inputs, bind, stop_requested)
        return 0

    return await race(obey_signals(), serve())


async def run_worker(role: Role, gpus: str | None, workers: int, address: Address | None) -> int:
    """`gpus` is as the user gave it. On CPUs, `workers` processes start."""
    visible = [] if role == "reward" or gpus == "none" else visible_gpus()
    chosen = None if gpus is None else select_gpus(gpus, visible)
    if workers > 1 and (chosen or (chosen is None and visible)):
        raise UserError("--workers is for CPUs. Add --gpus none, or let --gpus say how many start.")

    async def place_and_work() -> int:
        found = await _find_controller(address)
        with Sockets(read_key()) as sockets:
            config = await _ask_config(sockets, found)
        default = visible[: config.generator.tensor_parallel if role == "generator" else 1]
        shares = gpus_per_process(role, config, default if chosen is None else chosen) or [[]] * workers
        if len(shares) == 1:
            return await _work(role, shares[0], found)
        given = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(given) if given.isdigit() else max(cores() // len(shares), 1)
        return await _start_several([Placement(role, share, threads) for share in shares], found)

    return await race(_next_signal(), place_and_work())


async def _ask_config(sockets: Sockets, address: Address) -> Config:
    answer = await ask_until_answered(sockets, address, AskConfig(), BusConfig().controller_timeout_s)
    assert isinstance(answer.event, Settings)
    return Config.model_validate_json(answer.event.config_json)


async def _work(role: Role, gpus: Sequence[str], address: Address) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads starve the other roles
    try:
        with Sockets(read_key()) as sockets:
            link = await Link.join(sockets, address, role, f"cuda:{','.join(gpus)}" if gpus else "cpu")
            await role_main(role)(link)
    except* StartOver as reasons:
        log.warning("starting over", reason=describe(reasons))
        start_over(python_module("areal_bus", "run", "--role", role, "--controller", str(address)))
    return 0


async def _start_several(placements: Sequence[Placement], address: Address) -> int:
    async with Children() as children:
        for each in placements:
            arguments = ["--role", each.role, "--controller", str(address)]
            await children.start(f"{each.role} on {each.describe()}", arguments, each.environment)
        for ending in asyncio.as_completed([child.process.wait() for child in children.all]):
            if status := await ending:
                return abs(status)
    return max(abs(child.process.returncode or 0) for child in children.all)


async def _find_controller(given: Address | None) -> Address:
    """Roles start in any order, so neither the controller nor the key that it makes need be there yet."""
    patience_s = BusConfig().controller_timeout_s
    deadline, said = time.monotonic() + patience_s, None
    while not ((address := given or local_controller()) and key_file().exists()):
        missing = f"the bus key at {key_file()}" if address else "a controller on this machine"
        if said != (said := missing):
            log.info(f"waiting for {missing}")
        if time.monotonic() > deadline:
            raise RunFailed(f"gave up waiting for {missing} after {patience_s:g} s.")
        await asyncio.sleep(0.2)
    return address


async def _next_signal() -> int:
    """Waits for SIGINT or SIGTERM, and returns the usual exit status for it."""
    received: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return 128 + await received.get()
