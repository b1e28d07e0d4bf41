"""The model may run Python. Only its last message is graded, so a program's output never counts."""

from areal_bus.rewards.code import python_blocks
from areal_bus.rollout.episode import Episode


async def python_tool(episode: Episode) -> float:
    message = await episode.generate()
    for _ in range(episode.max_turns - 1):
        programs = python_blocks(message.rpartition("</think>")[2])
        if not programs or "\\boxed" in message.rpartition("```")[2]:
            break
        if not await episode.tell(f"```output\n{await episode.python(programs[-1])}\n```"):
            break
        message = await episode.generate()
    return await episode.grade(message)
