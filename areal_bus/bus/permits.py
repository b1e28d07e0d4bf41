"""Whose results may travel to the controller now. See offers.py."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from areal_bus.bus.offers import Cargo, Offer

PERMIT_S = 10.0  # a frozen worker, or a lost message, keeps room from the others for this long


@dataclass
class _Granted:
    offer: Offer
    age_s: float = 0.0


class Permits:
    """Grants offers in their order, while at most `max_bytes` are on their way.

    Groups and gradings wait apart, so that slow graders never hold up a finished group. An offer above
    `max_bytes` travels alone.
    """

    def __init__(self, max_bytes: int, can_hold_gradings: Callable[[int], bool]) -> None:
        self.travelling: Counter[Cargo] = Counter()
        self._max_bytes = max_bytes
        self._can_hold_gradings = can_hold_gradings
        self._waiting: dict[Cargo, OrderedDict[str, tuple[int, Offer]]] = {
            "groups": OrderedDict(),
            "gradings": OrderedDict(),
        }
        self._granted: dict[str, dict[int, _Granted]] = {}
        self._offers_heard = 0

    def hear(self, worker: str, offer: Offer) -> bool:
        """Whether it was granted before, so that the permit must be repeated."""
        if offer.number in self._granted.get(worker, ()):
            return True
        waiting = self._waiting[offer.cargo]
        self._offers_heard += 1
        waiting[worker] = waiting[worker][0] if worker in waiting else self._offers_heard, offer
        return False

    def grants(self) -> Iterator[tuple[str, Offer]]:
        while cargo := self._next_cargo():
            worker, (_, offer) = next(iter(self._waiting[cargo].items()))
            if (total := self.travelling.total()) and total + offer.size > self._max_bytes:
                return
            del self._waiting[cargo][worker]
            self._granted.setdefault(worker, {})[offer.number] = _Granted(offer)
            self.travelling[cargo] += offer.size
            yield worker, offer

    def release(self, worker: str, number: int) -> None:
        if granted := self._granted.get(worker, {}).pop(number, None):
            self.travelling[granted.offer.cargo] -= granted.offer.size
            if not self._granted[worker]:
                del self._granted[worker]

    def leave(self, worker: str) -> None:
        for waiting in self._waiting.values():
            waiting.pop(worker, None)
        for number in list(self._granted.get(worker, ())):
            self.release(worker, number)

    def age(self, seconds: float) -> None:
        """Count only time in which results were being read."""
        for worker, permits in list(self._granted.items()):
            for number, granted in list(permits.items()):
                granted.age_s += seconds
                if granted.age_s > PERMIT_S:
                    self.release(worker, number)

    def _next_cargo(self) -> Cargo | None:
        groups, gradings = (next(iter(waiting.values()), None) for waiting in self._waiting.values())
        if (
            gradings
            and (not groups or gradings[0] < groups[0])
            and self._can_hold_gradings(self.travelling["gradings"] + gradings[1].size)
        ):
            return "gradings"
        return "groups" if groups else None
