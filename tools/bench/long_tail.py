"""Answer lengths with a long tail, whatever the model."""

import random

from areal_bus import Episode

LONGEST = 384


def draw_length(rng: random.Random) -> int:
    return min(1 + int(rng.lognormvariate(3.3, 1.0)), LONGEST)


async def random_length(episode: Episode) -> float:
    rng = random.Random(episode._name)  # the same lengths in every arm
    await episode.generate(draw_length(rng))
    return rng.random()
