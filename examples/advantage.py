"""An advantage of one's own. Use it as algorithm.advantage=examples/advantage.py:above_the_median."""

from statistics import median


def above_the_median(rewards):
    """Compare each answer with its group's median. `rewards` has one list for each group."""
    return [[reward - median(group) for reward in group] for group in rewards]
