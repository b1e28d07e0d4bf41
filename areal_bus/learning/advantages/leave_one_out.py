"""The baseline is the mean reward of the group's other answers, as in RLOO."""

from areal_bus.learning.advantages import ByGroup, centred


def advantages(rewards: ByGroup, normalise: bool) -> ByGroup:
    # The distance from the others' mean is n / (n - 1) times that from the mean of all n.
    return [
        [distance * len(group) / max(len(group) - 1, 1) for distance in centred(group, normalise)]
        for group in rewards
    ]
