"""One reply from the model, which is graded."""

from areal_bus.rollout.episode import Episode


async def single_turn(episode: Episode) -> float:
    return await episode.grade(await episode.generate())
