"""Ready workers in order of their load, so that finding room takes no longer in a large run."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Place(NamedTuple):
    load: int
    seniority: int  # of equally loaded workers, the first to join goes first
    name: str
    version: int | None
    capacity: int


class Loads:
    """One role's ready workers. Of those with one version and capacity, only the least loaded matters."""

    def __init__(self) -> None:
        self.capacity = self.load = 0
        self._places: dict[str, Place] = {}
        self._alike: dict[tuple[int | None, int], list[Place]] = {}
        self._free: Counter[tuple[int | None, int]] = Counter()

    def __len__(self) -> int:
        return len(self._places)

    def put(self, place: Place) -> None:
        if self._places.get(place.name) != place:
            self.remove(place.name)
            self._places[place.name] = place
            self._count(place, 1)
            insort(self._alike.setdefault((place.version, place.capacity), []), place)

    def remove(self, name: str) -> None:
        if place := self._places.pop(name, None):
            self._count(place, -1)
            alike = self._alike[place.version, place.capacity]
            del alike[bisect_left(alike, place)]
            if not alike:
                del self._alike[place.version, place.capacity], self._free[place.version, place.capacity]

    def capacities(self) -> Iterator[tuple[Place, int]]:
        """One of each kind of worker, and the capacity of all that are like it."""
        return ((alike[0], len(alike) * alike[0].capacity) for alike in self._alike.values())

    def free_slots(self) -> Iterator[tuple[Place, int]]:
        """Likewise."""
        return ((alike[0], self._free[kind]) for kind, alike in self._alike.items())

    def kinds(self) -> Iterable[list[Place]]:
        return self._alike.values()

    def emptiest(self, count: int) -> Iterator[list[Place]]:
        """That many of each kind of worker."""
        return (alike[:count] for alike in self._alike.values())

    def with_room(self, weight: float) -> Iterator[Place]:
        return (alike[0] for alike in self._alike.values() if alike[0].load + weight <= alike[0].capacity)

    def _count(self, place: Place, sign: int) -> None:
        self.capacity += sign * place.capacity
        self.load += sign * place.load
        self._free[place.version, place.capacity] += sign * max(place.capacity - place.load, 0)
