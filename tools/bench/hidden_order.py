"""The staleness ablation's task: continue a sequence in which each symbol follows from the two before it.

The rule is a random table of 1,024 entries. A model starts out knowing it badly, and then gets only a reward:
1 if all of its four symbols are right.
"""

import random
import time
from itertools import product

from areal_bus import Episode
from areal_bus.learning.advantages import ByGroup, centred

SYMBOLS = "efghijklmnopqrstuvwxyz0123456789"  # each is one token of the tiny model, whatever its neighbours
LENGTH = 4
# A permutation for each latest symbol, so that all entries are needed equally often.
_NEXT = {
    before + latest: after
    for latest in SYMBOLS
    for before, after in zip(SYMBOLS, random.Random(latest).sample(SYMBOLS, len(SYMBOLS)), strict=True)
}


def _continued(text: str) -> str:
    for _ in range(LENGTH):
        text += _NEXT[text[-2:]]
    return text[2:]


REFERENCES = {start: _continued(start) for start in map("".join, product(SYMBOLS, repeat=2))}


async def all_right(episode: Episode) -> float:
    return float(await episode.generate() == REFERENCES[episode.row["question"]])


def after_a_pause(rewards: ByGroup) -> ByGroup:
    """GRPO's advantages. The pause lets the generator outpace the trainer, so that lag reaches its bound."""
    time.sleep(0.15)
    return [centred(group) for group in rewards]


def negatives_halved(rewards: ByGroup) -> ByGroup:
    return [[max(advantage, advantage / 2) for advantage in centred(group)] for group in rewards]
