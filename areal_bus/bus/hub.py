"""The controller's end of the bus."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NoReturn, TypeVar

import structlog
import zmq
from zmq.asyncio import Socket

from areal_bus.bus.codec import ANY_RUN, decode, decode_all, encode
from areal_bus.bus.offers import Offer, Permit, Sent
from areal_bus.bus.open_files import AMPLE_FILES, most_workers, raise_file_limit, too_few_files
from areal_bus.bus.permits import Permits
from areal_bus.bus.queues import Channel, SendQueue
from areal_bus.bus.relay import FILES_PER_CONNECTION, Relay
from areal_bus.bus.sockets import BULK_QUEUE, LOOPBACK, TAP_TOPIC, WORKERS_TOPIC, Address, Sockets, messages
from areal_bus.bus.summaries import summarise
from areal_bus.errors import UserError
from areal_bus.events import AskStatus, BadEvent, Event, Grade, Join, OfferDevices, Refused, Rejoin
from areal_bus.system.devices import reuse_message_memory
from areal_bus.system.threads import for_ever

log = structlog.get_logger()
T = TypeVar("T")
NAME = "controller"
QUERY_PORT = "door"  # the key that run folders store it under
_EVERYWHERE = ("*", "0.0.0.0")
_SIGNALS_QUEUE = 16  # messages that ZeroMQ holds for each worker, in each direction


class Hub:
    """Sockets for queries, broadcasts, workers' signals and their work, and results.

    Results have a socket of their own, so that a heartbeat never queues behind megabytes of tokens.
    """

    def __init__(self, sockets: Sockets, run: str, bind: Address, former_ports: Mapping[str, int]) -> None:
        self.ports: dict[str, int] = {}
        self.rejected = 0
        self._sockets = sockets
        self._run = run
        self._former_ports = former_ports
        self._is_tapped = False
        self._summaries = itertools.count()
        self._work_queues: dict[str, SendQueue] = {}
        self._permits = Permits(32 << 20, lambda _: True)
        self._is_reading_results = True
        self._file_limit = raise_file_limit()
        self._relay: Relay | None = None
        reuse_message_memory()
        try:
            # ZeroMQ binds to numbers and interfaces, not to host names.
            self._bind = bind if bind.host in _EVERYWHERE else Address(socket.gethostbyname(bind.host), 0)
            self._queries = self._listen_for_queries(bind.port)
        except (zmq.ZMQError, OSError) as error:
            raise UserError(f"cannot listen on {bind}: {error.strerror}. Choose another --bind.") from None
        self._broadcasts = self._listen("broadcasts", zmq.XPUB)
        self._signals = Channel(self._listen("signals", zmq.ROUTER, queue=_SIGNALS_QUEUE))
        self._signals.socket.router_mandatory = True  # say when a message cannot go, and do not drop it
        self._results = Channel(self._listen("results", zmq.PULL, queue=BULK_QUEUE))
        self.bind_host = self._bind.host
        host = socket.gethostname() if bind.host in _EVERYWHERE else bind.host
        self.address = Address(host, self.ports[QUERY_PORT])

    def limit_results(self, travelling_bytes: int, can_hold_gradings: Callable[[int], bool]) -> None:
        """Generators hold back results beyond these limits. Call it before `serve`."""
        self._permits = Permits(travelling_bytes, can_hold_gradings)

    async def serve(
        self,
        reply_to: Callable[[str, Event], Event],
        handle: Callable[[str, Event], None],
        room: Callable[[], Awaitable[object]] | None = None,
    ) -> NoReturn:
        """Both callbacks take the sender and the event, and raise BadEvent for one that is out of place.

        No further result is read until `room` returns.
        """
        with self._signals, self._results:
            await for_ever(
                self._sockets.authenticate(),
                self._reply_to_queries(reply_to),
                self._watch_for_taps(),
                self._receive_signals(handle),
                self._receive_results(handle, room),
                self._expire_permits(),
                *([self._relay.serve()] if self._relay else []),
            )

    def open_work_queue(self, worker: str) -> None:
        if worker not in self._work_queues:
            self._work_queues[worker] = SendQueue(self._signals, worker.encode())

    def close_work_queue(self, worker: str) -> None:
        self._permits.leave(worker)
        if queue := self._work_queues.pop(worker, None):
            queue.close()

    def send(self, worker: str, event: Event) -> None:
        if queue := self._work_queues.get(worker):
            frame = partial(encode, self._run, NAME, event)
            queue.post(frame if type(event) is Grade else frame())  # queued gradings still share their row
            self._publish_summary(event, NAME, worker)

    def broadcast(self, event: Event) -> None:
        if isinstance(event, Rejoin):  # after a restart, each worker would get one for every other worker
            self._signals.try_to_send(encode(self._run, NAME, event), event.worker.encode())
        else:
            self._publish(WORKERS_TOPIC, event)
        self._publish_summary(event, NAME, "all")

    def _listen_for_queries(self, port: int) -> Socket:
        if self._file_limit >= AMPLE_FILES:
            return self._listen(QUERY_PORT, zmq.ROUTER, port)
        queries, inner_port = self._sockets.bind(zmq.ROUTER, LOOPBACK)
        connections = max(most_workers(self._file_limit) // FILES_PER_CONNECTION, 4)
        relay_from = partial(Relay, target=LOOPBACK.at(inner_port), connections=connections)
        self._relay = self._at_its_former_port(QUERY_PORT, port, relay_from)
        self.ports[QUERY_PORT] = self._relay.port
        return queries

    def _listen(self, name: str, kind: int, port: int = 0, queue: int = 1000) -> Socket:
        bind = partial(self._sockets.bind, kind, queue=queue)
        listener, self.ports[name] = self._at_its_former_port(name, port, bind)
        return listener

    def _at_its_former_port(self, name: str, port: int, listen: Callable[[Address], T]) -> T:
        """At `port` if there is one, and at any if the former one is taken."""
        try:
            return listen(self._bind.at(port or self._former_ports.get(name, 0)))
        except (zmq.ZMQError, OSError):
            if port:
                raise
            return listen(self._bind.at(0))

    async def _reply_to_queries(self, reply_to: Callable[[str, Event], Event]) -> None:
        async for client, *frames in messages(self._queries):
            try:
                run, sender, query = decode(frames[-1])
                if run not in (ANY_RUN, self._run):
                    raise BadEvent("it belongs to another run")
                reply = self._refuse_if_full(sender, query) or reply_to(sender, query)
                if not isinstance(query, AskStatus | OfferDevices):
                    self._publish_summary(query, sender, NAME)
            except BadEvent as error:
                self._reject(error)
                reply = Refused(reason=f"the message was rejected, because {error}")
            await self._queries.send_multipart([client, encode(self._run, NAME, reply)])

    def _refuse_if_full(self, sender: str, query: Event) -> Refused | None:
        joined = len(self._work_queues)
        is_new = isinstance(query, Join) and sender not in self._work_queues
        if not is_new or joined < most_workers(self._file_limit):
            return None
        reason = too_few_files(self._file_limit, joined + 1)
        log.warning("worker refused", worker=sender, because=reason)
        return Refused(reason=reason)

    async def _receive_signals(self, handle: Callable[[str, Event], None]) -> None:
        async for message in self._signals.messages():
            self._deliver(message, handle)

    async def _receive_results(
        self, handle: Callable[[str, Event], None], room: Callable[[], Awaitable[object]] | None
    ) -> None:
        async for message in self._results.messages():
            self._deliver(message, handle)
            if room:
                self._is_reading_results = False
                await room()
                self._is_reading_results = True

    def _deliver(self, message: memoryview, handle: Callable[[str, Event], None]) -> None:
        try:
            envelopes = decode_all(message, self._run)
        except BadEvent as error:
            self._reject(error)
            return
        for _, sender, event in envelopes:
            if type(event) is Offer:
                if sender in self._work_queues and self._permits.hear(sender, event):
                    self._permit(sender, event)
            elif type(event) is Sent:
                self._permits.release(sender, event.number)
            else:
                try:
                    self._publish_summary(event, sender, NAME)
                    handle(sender, event)
                except BadEvent as error:
                    self._reject(error)
        for worker, offer in self._permits.grants():
            self._permit(worker, offer)

    def _permit(self, worker: str, offer: Offer) -> None:
        self._work_queues[worker].post(encode(self._run, NAME, Permit(number=offer.number)))

    async def _expire_permits(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._is_reading_results:
                self._permits.age(1)

    async def _watch_for_taps(self) -> None:
        """Summaries are sent only while a tap listens. XPUB reports a topic's first and last subscriber."""
        async for change, *_ in messages(self._broadcasts):
            if change[1:] == TAP_TOPIC:
                self._is_tapped = bool(change[0])

    def _reject(self, error: BadEvent) -> None:
        self.rejected += 1
        if self.rejected.bit_count() == 1:  # powers of two, so that a flood cannot fill the log
            log.warning("event rejected", because=str(error), so_far=self.rejected)

    def _publish_summary(self, event: Event, source: str, target: str) -> None:
        if self._is_tapped:
            self._publish(TAP_TOPIC, summarise(next(self._summaries), event, source, target))

    def _publish(self, topic: bytes, event: Event) -> None:
        self._broadcasts.send_multipart([topic, encode(self._run, NAME, event)])  # PUB drops, never waits
