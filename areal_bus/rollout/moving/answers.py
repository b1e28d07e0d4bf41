"""All the answers that one generator has a part in, as their owner or as their host."""

import asyncio
from collections.abc import Iterable

from areal_bus.bus.link import Link
from areal_bus.engines.protocol import Engine
from areal_bus.events import Generate
from areal_bus.images import ImageStore
from areal_bus.rollout.moving.calls import Call, TimedEngine
from areal_bus.rollout.moving.guests import Guests
from areal_bus.rollout.moving.owned import OwnedGroup, OwnerServices
from areal_bus.rollout.moving.saving import Saver
from areal_bus.rollout.stop_strings import Decode

_EARLY_HEARTBEATS = 10  # the most that are sent between two regular ones


class Answers:
    def __init__(self, link: Link, engine: Engine, decode: Decode, images: ImageStore) -> None:
        self.engine = TimedEngine(engine)
        self.owned: dict[str, OwnedGroup] = {}  # by lease
        self.guests = Guests(link, self.engine, decode, images)
        self.saver = Saver(link, self._calls)
        self._link = link
        self._services = OwnerServices(link, self.engine, self.saver, images, self._free_a_slot)
        self._heartbeat: asyncio.TimerHandle | None = None
        link.on_connect = self._send_again

    def own(self, work: Generate) -> OwnedGroup:
        owned = self.owned[work.lease] = OwnedGroup(self._services, work)
        return owned

    def release_guests(self, leases: Iterable[str]) -> None:
        self.saver.include_once(self.guests.release(leases))  # for when their owner is gone

    # A heartbeat asks for these two, at times from another thread.

    def running(self) -> dict[str, int]:
        own = {
            name: tokens for group in list(self.owned.values()) for name, tokens in group.running().items()
        }
        return own | self.guests.lengths()

    def ended(self) -> dict[str, int]:
        return {name: tokens for group in list(self.owned.values()) for name, tokens in group.ended().items()}

    def _calls(self) -> list[Call]:
        return [*(call for group in self.owned.values() for call in group.calls()), *self.guests.calls()]

    def _send_again(self) -> None:
        self.saver.start_over()
        self.guests.repeat_replies()

    def _free_a_slot(self) -> None:
        """The controller hears of it from a heartbeat, which answers that end together can share."""
        if not self._heartbeat:
            delay_s = self._link.config.bus.heartbeat_s / _EARLY_HEARTBEATS
            self._heartbeat = asyncio.get_running_loop().call_later(delay_s, self._send_heartbeat)

    def _send_heartbeat(self) -> None:
        self._heartbeat = None
        if self.ended():  # or their groups have been delivered meanwhile
            self._link.send_heartbeat()
