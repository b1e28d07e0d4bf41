"""The baseline comes from the value head, so the rewards pass unchanged to learning/values.py."""

from areal_bus.learning.advantages import ByGroup


def advantages(rewards: ByGroup, normalise: bool) -> ByGroup:
    return rewards
