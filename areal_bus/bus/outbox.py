"""A generator's results, held back until the controller has room for them. See offers.py."""

from collections.abc import Iterator

from areal_bus.bus.offers import Cargo, Offer
from areal_bus.events import Request

OFFER_BYTES = 1 << 20  # unless one result is larger. Generators take turns of this size.


class Outbox:
    """Results of one kind. One offer is open at a time, for the oldest of them."""

    def __init__(self, cargo: Cargo, numbers: Iterator[int]) -> None:
        self.open_offer: Offer | None = None
        self._cargo: Cargo = cargo
        self._numbers = numbers
        self._waiting: dict[str, tuple[Request, int]] = {}

    def add(self, result: Request, size: int) -> None:
        """A result that is added again keeps its place."""
        self._waiting[result.key] = result, size

    def withdraw(self, key: str) -> None:
        self._waiting.pop(key, None)

    def new_offer(self) -> Offer | None:
        if self.open_offer or not self._waiting:
            return None
        first_size = next(iter(self._waiting.values()))[1]
        size = sum(size for _, size in self._oldest(max(OFFER_BYTES, first_size)))
        self.open_offer = Offer(number=next(self._numbers), cargo=self._cargo, size=size)
        return self.open_offer

    def take(self, number: int) -> list[Request]:
        """The results that a permit lets through."""
        if not self.open_offer or self.open_offer.number != number:
            return []
        results = [result for result, _ in self._oldest(self.open_offer.size)]
        for result in results:
            del self._waiting[result.key]
        self.open_offer = None
        return results

    def _oldest(self, room: int) -> Iterator[tuple[Request, int]]:
        for result, size in self._waiting.values():
            room -= size
            if room < 0:
                return
            yield result, size
