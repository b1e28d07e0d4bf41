"""Events to and from msgpack."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from areal_bus.bus import offers
from areal_bus.bus.version_runs import restore_versions, shorten_versions
from areal_bus.errors import RunFailed
from areal_bus.events import PROTOCOL, BadEvent, Event, GroupDone, Notice, Reply, Request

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


_ALL_TYPES = {kind.__name__: kind for kind in _kinds(Event)}
EVENT_TYPES = {name: kind for name, kind in _ALL_TYPES.items() if kind.__module__ != offers.__name__}
_MALFORMED = (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException)


def encode(run: str, sender: str, event: Event) -> bytes:
    name, body = type(event).__name__, event.model_dump()
    if type(event) is GroupDone:
        shorten_versions(body["group"])
    # Text from a model or a grader's error may hold lone surrogates, which are not valid UTF-8.
    frame: bytes = msgpack.packb([PROTOCOL, run, sender, name, body], unicode_errors="replace")
    if len(frame) > MAX_EVENT_BYTES:
        raise RunFailed(f"a {name} event of {len(frame)} bytes exceeds the bus's limit of {MAX_EVENT_BYTES}.")
    return frame


def decode(frame: bytes, run: str = ANY_RUN) -> Envelope:
    """Raises BadEvent for anything but a valid event of this protocol and of `run`."""
    first, *others = decode_all(frame, run)
    if others:
        raise BadEvent("it holds several events")
    return first


def decode_all(message: bytes | memoryview, run: str = ANY_RUN) -> list[Envelope]:
    """A message is one or more encoded events, end to end. One bad event spoils it."""
    if len(message) > MAX_EVENT_BYTES:
        raise BadEvent(f"it has more than {MAX_EVENT_BYTES} bytes")
    try:
        return [_validate(fields, run) for fields in _unpack(message)]
    except _MALFORMED as error:
        raise BadEvent(f"it is malformed ({type(error).__name__})") from None


def _unpack(message: bytes | memoryview) -> list[Any]:
    try:
        return [msgpack.unpackb(message)]
    except msgpack.ExtraData as more:
        unpacked, rest = [more.unpacked], more.extra
    unpacker = msgpack.Unpacker(max_buffer_size=len(rest))
    unpacker.feed(rest)
    while unpacker.tell() < len(rest):
        unpacked.append(unpacker.unpack())
    return unpacked


def _validate(fields: Any, run: str) -> Envelope:
    protocol, *rest = fields
    if protocol != PROTOCOL:
        raise BadEvent(f"it speaks protocol {protocol!r:.20}, and this areal-bus speaks {PROTOCOL}")
    sent_run, sender, name, body = rest
    if not isinstance(sent_run, str) or not isinstance(sender, str):
        raise BadEvent("it has no run id or sender")
    if run not in (ANY_RUN, sent_run):
        raise BadEvent("it belongs to another run")
    if name == GroupDone.__name__:
        restore_versions(body["group"])
    return Envelope(sent_run, sender, _ALL_TYPES[name].model_validate(body))
