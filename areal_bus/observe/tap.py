"""A live run's events, as they cross the bus."""

from collections.abc import AsyncIterator
from contextlib import suppress

import structlog

from areal_bus.bus.codec import decode
from areal_bus.bus.keys import read_key
from areal_bus.bus.sockets import TAP_TOPIC, Sockets
from areal_bus.errors import RunFailed, UserError
from areal_bus.events import AskStatus, BadEvent, Summary
from areal_bus.observe.status import ENDED, Target

log = structlog.get_logger()
_QUIET_MS = 5000


async def live_events(target: Target) -> AsyncIterator[Summary]:
    """Ends with the run. A slow reader misses events, and never holds the run up."""
    status = await target.ask(AskStatus())
    if status.state in ENDED:
        raise UserError(
            f"{status.output} is {status.state}, so there are no live events. Try `areal-bus report`."
        )
    with Sockets(read_key()) as sockets:
        socket = sockets.subscribe(target.address.at(status.ports["broadcasts"]), TAP_TOPIC)
        number = None
        while True:
            if not await socket.poll(_QUIET_MS):
                if (status := await target.ask(AskStatus())).state == "crashed":
                    raise RunFailed("the controller has died.")
                if status.state in ENDED:
                    return
                continue
            with suppress(BadEvent):
                summary = decode((await socket.recv_multipart())[-1]).event
                if isinstance(summary, Summary):
                    if number is not None and summary.number > number + 1:
                        log.warning(f"this tap fell behind, and missed {summary.number - number - 1} events")
                    number = summary.number
                    yield summary
                    if summary.event == "RunEnded":
                        return
