"""A live run's events, as they cross the bus."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from areal_bus.bus.codec import BadEvent, decode
from areal_bus.bus.events import AskStatus, Summary
from areal_bus.bus.keys import read_key
from areal_bus.bus.sockets import TAP_TOPIC, Sockets
from areal_bus.errors import RunFailed, UserError
from areal_bus.observe.status import ENDED, Target

_QUIET_MS = 5000


async def tap(target: Target) -> AsyncIterator[Summary]:
    """Ends with the run. A slow reader misses events, and never holds the run up."""
    status = await target.ask(AskStatus())
    if status.state in ENDED:
        raise UserError(
            f"{status.output} is {status.state}, so there are no live events. Try `areal-bus rollouts`."
        )
    with Sockets(read_key()) as sockets:
        socket = sockets.subscribe(target.address.at(status.ports["broadcasts"]), TAP_TOPIC)
        while True:
            if not await socket.poll(_QUIET_MS):
                if (state := (await target.ask(AskStatus())).state) == "crashed":
                    raise RunFailed("the controller has died.")
                if state in ENDED:
                    return
                continue
            with suppress(BadEvent):
                summary = decode((await socket.recv_multipart())[-1]).event
                if isinstance(summary, Summary):
                    yield summary
                    if summary.event == "RunEnded":
                        return


def as_json(summary: Summary) -> str:
    head = {"time": summary.time, "event": summary.event, "source": summary.source, "target": summary.target}
    return json.dumps(head | summary.fields)


def as_text(summary: Summary) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(summary.time)) + f"{summary.time % 1:.3f}"[1:]
    fields = " ".join(
        f"{name}={_shown(value)}" for name, value in summary.fields.items() if value is not None
    )
    return f"{clock}  {summary.event:<15} {_shown(summary.source)} > {_shown(summary.target)}  {fields}"


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value) if str(value).isprintable() else ascii(value)
