"""The model tries again after a wrong answer. The reward is that of its last attempt."""

from areal_bus.rollout.episode import Episode
from areal_bus.rollout.workflows.single_turn import single_turn


async def retry(episode: Episode) -> float:
    reward = await single_turn(episode)
    for _ in range(episode.max_turns - 1):
        if reward >= 1 or not await episode.tell("That is not right. Try again."):
            break
        reward = await single_turn(episode)
    return reward
