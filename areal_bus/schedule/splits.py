"""The ways to split the nodes' devices between trainer ranks and generators.

Movable devices are numbered across the nodes, and the first ones train. So one number, the ranks, tells
every node what to run:

    node 0: T T T G    node 1: G G G G        3 ranks
    node 0: T T T T    node 1: T G G G        5 ranks
"""

from collections.abc import Iterable
from typing import NamedTuple


class Devices(NamedTuple):
    """One node's movable devices."""

    first: int
    number: int
    per_generator: int = 1
    may_train: bool = True

    def ranks(self, of_all: int) -> int:
        return min(max(of_all - self.first, 0), self.number)

    def generators(self, ranks_of_all: int) -> int:
        return (self.number - self.ranks(ranks_of_all)) // self.per_generator


def possible_splits(nodes: Iterable[Devices], start: int, fewest_ranks: int) -> dict[int, int]:
    """The generators for each number of ranks. Only the split at the start may leave a device idle."""
    nodes = sorted(nodes)
    generators, reach = sum(node.generators(0) for node in nodes), 0
    splits = {}
    for node in nodes:
        if node.first != reach or not node.may_train:
            break
        generators -= node.generators(0)
        for ranks in range(reach + 1, reach + node.number + 1):
            fills_the_node = (reach + node.number - ranks) % node.per_generator == 0
            left = generators + node.generators(ranks)
            if left and (ranks == start or (fills_the_node and ranks >= fewest_ranks)):
                splits[ranks] = left
        reach += node.number
    return splits
