"""The controller's end of the bus."""

import itertools
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

import structlog
import zmq
from zmq.asyncio import Socket

from areal_bus.bus.codec import ANY_RUN, decode, encode
from areal_bus.bus.sockets import BULK_QUEUE, TAP_TOPIC, WORKERS_TOPIC, Address, SendQueue, Sockets, messages
from areal_bus.bus.summaries import summarise
from areal_bus.errors import UserError
from areal_bus.events import AskStatus, BadEvent, Event, Refused
from areal_bus.system.threads import for_ever

log = structlog.get_logger()
NAME = "controller"
QUERY_PORT = "door"  # the key that run folders store it under
_EVERYWHERE = ("*", "0.0.0.0")


class Hub:
    """Sockets for queries, broadcasts, workers' signals and results, and one to send each worker its work.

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
        self._work_queues: dict[str, tuple[SendQueue, int]] = {}
        try:
            # ZeroMQ binds to numbers and interfaces, not to host names.
            self._bind = bind if bind.host in _EVERYWHERE else Address(socket.gethostbyname(bind.host), 0)
            self._queries = self._listen(QUERY_PORT, zmq.ROUTER, bind.port)
        except (zmq.ZMQError, OSError) as error:
            raise UserError(f"cannot listen on {bind}: {error.strerror}. Choose another --bind.") from None
        self._broadcasts = self._listen("broadcasts", zmq.XPUB)
        self._signals = self._listen("signals", zmq.PULL)
        self._results = self._listen("results", zmq.PULL, queue=BULK_QUEUE)
        self.bind_host = self._bind.host
        host = socket.gethostname() if bind.host in _EVERYWHERE else bind.host
        self.address = Address(host, self.ports[QUERY_PORT])

    async def serve(
        self,
        reply_to: Callable[[str, Event], Event],
        handle: Callable[[str, Event], None],
        room: Callable[[], Awaitable[object]] | None = None,
    ) -> NoReturn:
        """Both callbacks take the sender and the event, and raise BadEvent for one that is out of place.

        No further result is read until `room` returns.
        """
        await for_ever(
            self._sockets.authenticate(),
            self._reply_to_queries(reply_to),
            self._watch_for_taps(),
            self._receive(self._signals, handle),
            self._receive(self._results, handle, room),
        )

    def open_work_queue(self, worker: str) -> int:
        if worker not in self._work_queues:
            push_socket, port = self._sockets.bind(zmq.PUSH, self._bind.at(0), queue=64)
            self._work_queues[worker] = SendQueue(push_socket), port
        return self._work_queues[worker][1]

    def close_work_queue(self, worker: str) -> None:
        if worker in self._work_queues:
            self._work_queues.pop(worker)[0].socket.close()

    def send(self, worker: str, event: Event) -> None:
        if worker in self._work_queues:
            self._work_queues[worker][0].post(encode(self._run, NAME, event))
            self._publish_summary(event, NAME, worker)

    def broadcast(self, event: Event) -> None:
        self._publish(WORKERS_TOPIC, event)
        self._publish_summary(event, NAME, "all")

    def _listen(self, name: str, kind: int, port: int = 0, queue: int = 1000) -> Socket:
        wanted = self._bind.at(port or self._former_ports.get(name, 0))
        try:
            listener, self.ports[name] = self._sockets.bind(kind, wanted, queue)
        except zmq.ZMQError:
            if port:
                raise
            listener, self.ports[name] = self._sockets.bind(kind, self._bind.at(0), queue)
        return listener

    async def _reply_to_queries(self, reply_to: Callable[[str, Event], Event]) -> None:
        async for client, *frames in messages(self._queries):
            try:
                run, sender, query = decode(frames[-1])
                if run not in (ANY_RUN, self._run):
                    raise BadEvent("it belongs to another run")
                reply = reply_to(sender, query)
                if not isinstance(query, AskStatus):
                    self._publish_summary(query, sender, NAME)
            except BadEvent as error:
                self._reject(error)
                reply = Refused(reason=f"the message was rejected, because {error}")
            await self._queries.send_multipart([client, encode(self._run, NAME, reply)])

    async def _receive(
        self,
        pull_socket: Socket,
        handle: Callable[[str, Event], None],
        room: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        async for frames in messages(pull_socket):
            try:
                _, sender, event = decode(frames[-1], self._run)
                self._publish_summary(event, sender, NAME)
                handle(sender, event)
            except BadEvent as error:
                self._reject(error)
            if room:
                await room()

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
