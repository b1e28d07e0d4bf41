"""The baseline is the mean reward of the whole batch, as in AReaL."""

from itertools import chain, islice

from areal_bus.learning.advantages import ByGroup, centred


def advantages(rewards: ByGroup, normalise: bool) -> ByGroup:
    flat = iter(centred(list(chain(*rewards)), normalise))
    return [list(islice(flat, len(group))) for group in rewards]
