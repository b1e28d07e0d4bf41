"""The events by which a generator asks for room before it sends texts or groups.

ZeroMQ bounds its queues in messages for each peer, so a thousand peers could fill any memory.

    generator                     controller
        |-------- Offer ------------->|   on the signals socket
        |<------- Permit -------------|   once there is room
        |-- Grade or GroupDone ... -->|   on the results socket
        |-------- Sent -------------->|   behind them, so that the room can be given again

They concern only the two ends of the bus. Neither a role nor the tap sees them.
"""

from typing import Any, Literal

from pydantic import NonNegativeInt

from areal_bus.events import Event
from areal_bus.records import Record

Cargo = Literal["gradings", "groups"]
_BYTES_PER_FIELD = 32


class Offer(Event):
    number: int
    cargo: Cargo
    size: NonNegativeInt


class Permit(Event):
    number: int


class Sent(Event):
    number: int


def size_of(value: Any) -> int:
    """Roughly the bytes that a record takes, in memory or on the bus, without the cost of encoding it."""
    kind = type(value)
    if kind is bytes:
        return len(value)
    if kind is str:
        return len(value) if value.isascii() else 4 * len(value)
    if kind is dict:
        value = [*value, *value.values()]
    elif kind is not list:
        if kind in (bool, int, float) or not isinstance(value, Record):
            return 0
        value = value.__dict__.values()
    return _BYTES_PER_FIELD * len(value) + sum(map(size_of, filter(None, value)))
