"""Events to and from msgpack."""

from collections.abc import Iterator
from typing import NamedTuple

import msgpack

from areal_bus.errors import RunFailed
from areal_bus.events import PROTOCOL, BadEvent, Event, Notice, Reply, Request

MAX_EVENT_BYTES = 64 << 20
ANY_RUN = ""  # what a client sends before it knows the run's id


class Envelope(NamedTuple):
    run: str
    sender: str
    event: Event


def _kinds(base: type[Event]) -> Iterator[type[Event]]:
    for kind in base.__subclasses__():
        if kind not in (Request, Reply, Notice):
            yield kind
        yield from _kinds(kind)


EVENT_TYPES = {kind.__name__: kind for kind in _kinds(Event)}


def encode(run: str, sender: str, event: Event) -> bytes:
    name = type(event).__name__
    # Text from a model or a grader's error may hold lone surrogates, which are not valid UTF-8.
    frame: bytes = msgpack.packb([PROTOCOL, run, sender, name, event.model_dump()], unicode_errors="replace")
    if len(frame) > MAX_EVENT_BYTES:
        raise RunFailed(f"a {name} event of {len(frame)} bytes exceeds the bus's limit of {MAX_EVENT_BYTES}.")
    return frame


def decode(frame: bytes, run: str = ANY_RUN) -> Envelope:
    """Raises BadEvent for anything but a valid event of this protocol and of `run`."""
    if len(frame) > MAX_EVENT_BYTES:
        raise BadEvent(f"it has more than {MAX_EVENT_BYTES} bytes")
    try:
        protocol, *rest = msgpack.unpackb(frame)
        if protocol != PROTOCOL:
            raise BadEvent(f"it speaks protocol {protocol!r:.20}, and this areal-bus speaks {PROTOCOL}")
        sent_run, sender, name, body = rest
        if not isinstance(sent_run, str) or not isinstance(sender, str):
            raise BadEvent("it has no run id or sender")
        if run not in (ANY_RUN, sent_run):
            raise BadEvent("it belongs to another run")
        return Envelope(sent_run, sender, EVENT_TYPES[name].model_validate(body))
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise BadEvent(f"it is malformed ({type(error).__name__})") from None
