"""Answer lengths with a long tail, whatever the model."""

import random

from areal_bus import Episode

LONGEST = 384


def draw_length(chance: random.Random) -> int:
    return min(1 + int(chance.lognormvariate(3.3, 1.0)), LONGEST)


async def ramble(episode: Episode) -> float:
    chance = random.Random(episode._name)  # the same lengths in every arm
    await episode.generate(draw_length(chance))
    return chance.random()
