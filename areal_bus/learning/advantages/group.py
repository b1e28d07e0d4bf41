"""The baseline is the mean reward of the answer's own group, as in GRPO."""

from areal_bus.learning.advantages import ByGroup, centred


def advantages(rewards: ByGroup, normalise: bool) -> ByGroup:
    return [centred(group, normalise) for group in rewards]
