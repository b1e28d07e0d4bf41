"""A worker's end of the bus."""

import asyncio
import itertools
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any, NoReturn, Self

import structlog
import zmq

from areal_bus import events, users_code
from areal_bus.bus.codec import ANY_RUN, MAX_EVENT_BYTES, decode_all, encode
from areal_bus.bus.offers import Permit, Sent, size_of
from areal_bus.bus.outbox import Outbox
from areal_bus.bus.queries import ask_until_answered
from areal_bus.bus.queues import Channel, SendQueue
from areal_bus.bus.sockets import WORKERS_TOPIC, Address, Sockets
from areal_bus.config.render import changes
from areal_bus.config.schema import CONTROLLER_ONLY, BusConfig, Config
from areal_bus.config.source_configs import changed_sources
from areal_bus.errors import EndsTheRun, Fatal, RunFailed, StartOver, UserError, describe, first_cause
from areal_bus.events import BadEvent, Event, Heartbeat, PolicyVersion, Reply, Request, RunEnded, Welcome
from areal_bus.records import Role
from areal_bus.store.folder import RunFolder
from areal_bus.system.devices import BORROWS_A_DEVICE, reuse_message_memory
from areal_bus.system.meter import Meter
from areal_bus.system.threads import for_ever, race

log = structlog.get_logger()
_MISSED_HEARTBEATS = 5  # before a worker joins again


class Link:
    """Joins a run, keeps the heartbeat going, and joins again whenever the controller has forgotten it."""

    welcome: Welcome
    config: Config

    def __init__(self, sockets: Sockets, address: Address, role: Role, device: str) -> None:
        self.sockets = sockets
        self.address = address
        self.name = f"{role}-{socket.gethostname()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.run = ANY_RUN
        self.incarnation: int | None = None
        self.leaving = False
        self.hand_over: Callable[[], Coroutine[Any, Any, None]] | None = None  # to do before it leaves
        self.on_connect: Callable[[], object] = bool  # events may have been lost, or the controller restarted
        self.trainer_waits = False
        self.meter = Meter()
        self.role = role
        self.device = device
        self._heartbeat: Callable[[], Heartbeat] = Heartbeat
        self._send_queues: dict[str, SendQueue] = {}
        numbers = itertools.count()
        gradings, groups = self._outboxes = Outbox("gradings", numbers), Outbox("groups", numbers)
        self._outbox_for: dict[type[Event], Outbox] = {
            events.Grade: gradings,
            events.ScoreTokens: gradings,
            events.GroupDone: groups,
            events.KeepImage: groups,
            events.SaveTokens: groups,
            events.SampleTurn: groups,
        }
        self._offering: asyncio.Handle | None = None
        self._work: asyncio.Queue[Event] = asyncio.Queue()  # bounded by the leases that we may hold
        self._unanswered: dict[str, tuple[Request, asyncio.Future[Reply]]] = {}
        self._policy: PolicyVersion | None = None
        self._policy_heard = asyncio.Event()
        self._heard_at = time.monotonic()

    @classmethod
    async def join(cls, sockets: Sockets, address: Address, role: Role, device: str = "cpu") -> Self:
        reuse_message_memory()
        link = cls(sockets, address, role, device)
        await link._join(BusConfig().controller_timeout_s)
        log.info("joined", name=link.name, controller=str(address), output=link.config.output)
        return link

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def borrows(self) -> bool:
        return self.role == "generator" and BORROWS_A_DEVICE in os.environ

    @property
    def sees_the_run_folder(self) -> bool:
        folder = RunFolder(self.config.output)
        return folder.holds_a_run() and folder.info().id == self.run

    def require_the_controllers_code(self) -> None:
        if users_code.fingerprint(self.config, self.role) != self.welcome.code_fingerprints[self.role]:
            raise UserError(
                f"your own code for this {self.role} differs from the controller's. Copy that file here."
            )

    async def serve(self, work: Coroutine[Any, Any, None], heartbeat: Callable[[], Heartbeat]) -> None:
        """Do `work` until the run ends. Raises if either fails."""
        self._heartbeat = heartbeat
        goodbye = events.Goodbye(error=None)
        try:
            ending = await race(self._stay_connected(), for_ever(work), self._watch_progress())
        except Exception as failure:
            if not isinstance(cause := first_cause(failure), StartOver):
                goodbye = events.Goodbye(error=describe(cause), fatal=isinstance(cause, EndsTheRun))
            raise
        finally:
            self.send(goodbye)
            self._disconnect(linger_ms=500)
        log.info("run ended", state=ending.state)
        if ending.state == "failed":
            raise Fatal(f"the run failed: {ending.error}")

    @property
    def is_ready(self) -> bool:
        return self._heartbeat().ready

    def send(self, event: Event) -> None:
        """Send once, with no promise that it arrives."""
        if outbox := self._outbox_for.get(type(event)):
            assert isinstance(event, Request)
            if (size := size_of(event)) > MAX_EVENT_BYTES // 2:
                encode(self.run, self.name, event)  # if it is too large, its sender must hear of it
            outbox.add(event, size)
            self._offering = self._offering or asyncio.get_running_loop().call_soon(self._offer)
        elif queue := self._send_queues.get("signals"):
            queue.post(encode(self.run, self.name, event))
            if type(event) is not events.Score:  # those come in crowds, and can go together
                queue.flush()

    def send_heartbeat(self) -> None:
        self.send(self._heartbeat().model_copy(update={"seconds": self.meter.read()}))

    async def request(self, request: Request) -> Reply:
        """Resend the request, at growing intervals, until the reply comes."""
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        timer: asyncio.TimerHandle

        def resend(waited_s: float) -> None:
            nonlocal timer
            self.send(request)
            retry_s = min(2 * waited_s, self.config.bus.lease_s)
            timer = loop.call_later(retry_s, resend, retry_s)

        self.send(request)
        self._unanswered[request.key] = request, reply
        first_s = _MISSED_HEARTBEATS * self.config.bus.heartbeat_s
        timer = loop.call_later(first_s, resend, first_s)
        try:
            return await reply
        finally:
            timer.cancel()
            del self._unanswered[request.key]
            if outbox := self._outbox_for.get(type(request)):
                outbox.withdraw(request.key)

    async def work(self) -> AsyncIterator[Event]:
        while True:
            yield await self._work.get()

    async def policy(self, newer_than: int = -1) -> PolicyVersion:
        """Wait for a newer version, and return the latest. Any that came in between are skipped."""
        while self._policy is None or self._policy.version <= newer_than:
            self._policy_heard.clear()
            await self._policy_heard.wait()
        return self._policy

    async def _join(self, timeout_s: float) -> None:
        join = events.Join(
            role=self.role,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=self.device,
            incarnation=self.incarnation,
            borrows=self.borrows,
        )
        reply = await ask_until_answered(
            self.sockets, self.address, join, timeout_s, run=self.run, sender=self.name
        )
        assert isinstance(reply.event, Welcome)
        if self.run != ANY_RUN:
            _require_the_same_settings(self.welcome, reply.event)
        self.run, self.welcome, self._heard_at = reply.run, reply.event, time.monotonic()
        self.config = Config.model_validate_json(self.welcome.config_json)

    async def _stay_connected(self) -> RunEnded:
        while True:
            if ending := await self._connect_and_listen():
                return ending
            log.warning("lost touch with the controller; joining again")
            await self._join(self.config.bus.controller_timeout_s)

    async def _connect_and_listen(self) -> RunEnded | None:
        at = {name: self.address.at(port) for name, port in self.welcome.ports.items()}
        self._disconnect()
        signals = Channel(self.sockets.connect_as(self.name, at["signals"]))
        results = Channel(self.sockets.connect(zmq.PUSH, at["results"]))
        self._send_queues = {"signals": SendQueue(signals), "results": SendQueue(results)}
        for request, _ in self._unanswered.values():
            self.send(request)
        self.on_connect()
        with (
            self.sockets.subscribe(at["broadcasts"], WORKERS_TOPIC) as subscription,
            Channel(subscription) as broadcasts,
            signals,
        ):
            return await race(self._listen(broadcasts), self._listen(signals), self._send_heartbeats())

    def _disconnect(self, linger_ms: int = 0) -> None:
        for queue in self._send_queues.values():
            queue.close()
            queue.channel.socket.close(linger_ms)
        self._send_queues = {}

    def _offer(self) -> None:
        self._offering = None
        for outbox in self._outboxes:
            if offer := outbox.new_offer():
                self.send(offer)

    def _send_results(self, permit: Permit) -> None:
        queue = self._send_queues["results"]
        for outbox in self._outboxes:
            for result in outbox.take(permit.number):
                queue.post(partial(encode, self.run, self.name, result))
        queue.post(encode(self.run, self.name, Sent(number=permit.number)))
        self._offer()

    async def _send_heartbeats(self) -> None:
        """Returns when the controller has gone quiet."""
        interval_s = self.config.bus.heartbeat_s
        missed = 0  # counted in beats, not seconds, so that our own pause is not blamed on the controller
        while missed < _MISSED_HEARTBEATS:
            heard_at = self._heard_at
            self.send_heartbeat()
            for outbox in self._outboxes:
                if outbox.open_offer:  # it or its permit may have been lost
                    self.send(outbox.open_offer)
            await asyncio.sleep(interval_s)
            missed = missed + 1 if heard_at == self._heard_at else 0

    async def _watch_progress(self) -> NoReturn:
        """Fail if work stops advancing. A stuck engine still sends heartbeats, and would get more work."""
        bus, progress, stalled_s = self.config.bus, 0, 0.0
        while stalled_s <= bus.stall_s:
            await asyncio.sleep(bus.heartbeat_s)
            heartbeat = self._heartbeat()
            is_stalled = heartbeat.leases and heartbeat.progress == progress
            stalled_s = stalled_s + bus.heartbeat_s if is_stalled else 0.0
            progress = heartbeat.progress
        raise RunFailed(f"this worker's work has not advanced for bus.stall_s = {bus.stall_s:g} s.")

    async def _listen(self, source: Channel) -> RunEnded | None:
        """Returns None when the controller asks us to join again."""
        async for message in source.messages():
            try:
                envelopes = decode_all(message, self.run)
            except BadEvent as error:
                log.warning("event rejected", because=str(error))
                continue
            self._heard_at = time.monotonic()
            for _, _, event in envelopes:
                if type(event) is RunEnded:
                    return event
                if type(event) is events.Rejoin:
                    return None
                self._receive(event)
        return None

    def _receive(self, event: Event) -> None:
        match event:
            case Reply():
                if (waiting := self._unanswered.get(event.key)) and not waiting[1].done():
                    waiting[1].set_result(event)
            case Permit():
                self._send_results(event)
            case PolicyVersion():
                if self._policy is None or event.version > self._policy.version:
                    self._policy = event
                    self._policy_heard.set()
            case events.TrainerWaits():
                self.trainer_waits = event.waits
            case _:
                self._work.put_nowait(event)


def _require_the_same_settings(old: Welcome, new: Welcome) -> None:
    """Refuse changed settings: a loaded engine or optimizer would go on using the old ones."""
    before, after = (Config.model_validate_json(welcome.config_json) for welcome in (old, new))
    changed = [name for name in changes(before, after) if not name.startswith(CONTROLLER_ONLY)]
    changed += changed_sources(before, after)
    if old.code_fingerprints != new.code_fingerprints:
        changed.append("your own code")
    if old.teacher_fingerprint != new.teacher_fingerprint and "teacher.model" not in changed:
        changed.append("the teacher's files")
    if changed:
        raise RunFailed(
            f"the controller came back with a change to {', '.join(changed)}. Start this worker again."
        )
