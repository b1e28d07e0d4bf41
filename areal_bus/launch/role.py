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
from areal_bus.bus.keys import key_file, read_key
from areal_bus.bus.link import Link
from areal_bus.bus.registry import local_controller
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.config.schema import BusConfig
from areal_bus.errors import RunFailed, UserError
from areal_bus.launch.children import Children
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


async def run_worker(role: Role, gpus: Sequence[str], address: Address | None) -> int:
    if role == "trainer" and len(gpus) > 1:
        raise UserError("the trainer runs on one GPU. Name one in --gpus.")
    return await race(_next_signal(), _work(role, gpus, address))


async def _work(role: Role, gpus: Sequence[str], address: Address | None) -> int:
    address = await _find_controller(address)
    if len(gpus) > 1:
        return await _one_process_per_gpu(role, gpus, address)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads starve the other roles
    with Sockets(read_key()) as sockets:
        link = await Link.join(sockets, address, role, f"cuda:{gpus[0]}" if gpus else "cpu")
        await role_main(role)(link)
    return 0


async def _one_process_per_gpu(role: Role, gpus: Sequence[str], address: Address) -> int:
    async with Children() as children:
        for gpu in gpus:
            arguments = ["--role", role, "--controller", str(address)]
            await children.start(f"{role} on GPU {gpu}", arguments, {"CUDA_VISIBLE_DEVICES": gpu})
        await children.wait_for_all()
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
