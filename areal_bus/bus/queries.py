"""Sending one query to a controller, and waiting for its reply."""

import asyncio
import math
from contextlib import suppress
from typing import NoReturn

import structlog
import zmq
from zmq.asyncio import Socket

from areal_bus.bus.codec import ANY_RUN, Envelope, decode, encode
from areal_bus.bus.keys import key_file
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.errors import Fatal, StartOver, UserError
from areal_bus.events import AskStatus, BadEvent, Event, Refused, Status
from areal_bus.system.threads import race

log = structlog.get_logger()
_REJECTIONS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


async def ask(
    sockets: Sockets,
    address: Address,
    query: Event,
    *,
    run: str = ANY_RUN,
    sender: str = "client",
    timeout_s: float = 5.0,
) -> Envelope:
    """The controller's reply. Raises TimeoutError if none comes, and UserError if it refuses."""
    with sockets.client(zmq.DEALER) as socket, socket.get_monitor_socket(_REJECTIONS) as monitor:
        try:
            socket.connect(str(address))
            async with asyncio.timeout(timeout_s):
                await socket.send(encode(run, sender, query))
                frame = await race(_receive(socket), _watch_for_a_wrong_key(monitor, address))
        except* UserError as refusal:
            raise refusal.exceptions[0] from None
        finally:
            socket.disable_monitor()
    try:
        reply = decode(frame)
    except BadEvent as error:
        raise UserError(f"cannot understand the controller at {address}: {error}.") from None
    if isinstance(reply.event, Refused):
        kind = StartOver if reply.event.start_over else UserError
        raise kind(f"the controller at {address} refused: {reply.event.reason}.")
    return reply


async def ask_status(
    sockets: Sockets, address: Address, query: Event | None = None, *, run: str = ANY_RUN
) -> Status:
    reply = (await ask(sockets, address, query or AskStatus(), run=run)).event
    assert isinstance(reply, Status)
    return reply


async def ask_until_answered(
    sockets: Sockets, address: Address, query: Event, max_wait_s: float, **options: str
) -> Envelope:
    """Repeat `ask`, with its `run` and `sender` in `options`, until the controller is there to reply."""
    timeout_s = min(5, max_wait_s)
    for _ in range(math.ceil(max_wait_s / timeout_s)):
        with suppress(TimeoutError):
            return await ask(sockets, address, query, timeout_s=timeout_s, **options)
        log.info("waiting for the controller", address=str(address))
    raise Fatal(f"no controller has answered at {address} for {max_wait_s:g} s.")


async def _receive(socket: Socket) -> bytes:
    return await socket.recv()


async def _watch_for_a_wrong_key(monitor: Socket, address: Address) -> NoReturn:
    # One broken handshake may be a controller that died just then.
    for _ in range(3):
        await monitor.recv_multipart()
    raise UserError(
        f"{address} does not accept the key in {key_file()}. Copy the controller's key there, "
        "or name it in AREAL_BUS_KEY_FILE."
    )
