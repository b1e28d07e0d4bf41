"""A workflow of two turns. Use it as rollout.workflow=examples/workflow.py:with_a_hint."""

from areal_bus import Episode


async def with_a_hint(episode: Episode) -> float:
    """After an imperfect first turn, show the task's hint and give half credit for a second."""
    first = await episode.grade(await episode.generate())
    if first >= 1 or not await episode.tell(f"Hint: {episode.row['hint']} Try again."):
        return first
    return 0.5 * await episode.grade(await episode.generate())
