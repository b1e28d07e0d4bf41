"""The controller's part in answers that move: it keeps their tokens, and connects owners and hosts."""

from collections.abc import Callable
from functools import partial

from areal_bus.config.schema import Config
from areal_bus.controller.saved_tokens import TokenStore
from areal_bus.events import Ack, Event, ReadTokens, Sampled, SampleTurn, SaveTokens
from areal_bus.schedule.dispatch import Dispatcher, Work
from areal_bus.schedule.workers import Worker

MovingEvent = SaveTokens | ReadTokens | SampleTurn | Sampled


def long_answer_tokens(config: Config) -> int | None:
    """Draining promises each answer one version, which it could not keep on two generators."""
    return None if config.generator.swap == "drain" else config.generator.long_answer_tokens


class Moving:
    def __init__(
        self, config: Config, dispatcher: Dispatcher, store: TokenStore, send: Callable[[str, Event], None]
    ) -> None:
        self._dispatcher, self._hosting = dispatcher, dispatcher.hosting
        self._store, self._send = store, send
        self._hosting.mixes_versions = config.generator.swap != "drain"
        self._may_balance = not config.experts.replay_routing  # a turn that moves loses its routes so far
        self._awaits_hosts = True
        store.clear()

    def handle(self, sender: str, event: MovingEvent) -> None:
        groups = self._hosting.groups
        match event:
            case SaveTokens():
                wanted = {name: data for name, data in event.pieces.items() if name in groups}
                for name in wanted:
                    groups[name].has_saved_tokens = True
                self._store.add(wanted, then=partial(self._send, sender, Ack(key=event.key)))
            case ReadTokens():
                self._store.read(event, then=partial(self._send, sender))
            case SampleTurn() if (owner := self._owner_of(event)) and owner.name == sender:
                found = self._hosting.find(event.answer)
                if host := self._dispatcher.workers.holder(event.answer):
                    self._send(host.name, event)
                elif not (found and found[1] in found[0].awaited):
                    self._send(sender, Sampled(key=event.key, tokens=None))
            case Sampled() if owner := self._owner_of(event):
                self._send(owner.name, event)

    def tick(self, hosts_have_returned: bool) -> None:
        self._store.keep_only(self._hosting.groups)
        if self._awaits_hosts and hosts_have_returned:
            self._awaits_hosts = False
            for group in self._hosting.groups.values():
                group.awaited.clear()
        self._hosting.free_idle_slots(self._dispatcher.waiting)
        if self._may_balance:
            self._dispatcher.balance()

    def advance(self, trainer_waits: bool) -> None:
        self._hosting.lend(trainer_waits and self._hosting.mixes_versions)
        notices, self._hosting.notices = self._hosting.notices, []
        for worker, event in notices:
            self._send(worker, event)

    def _owner_of(self, turn: SampleTurn | Sampled) -> Worker[Work] | None:
        """None if the attempt that asked for it has ended."""
        return self._dispatcher.workers.holder(turn.key.rsplit("/", 2)[0])
