"""The workflows that we ship. A user's own has the same form."""

import inspect

from areal_bus import users_code
from areal_bus.errors import UserError
from areal_bus.rewards.code import python_blocks
from areal_bus.tasks.episode import Episode, Workflow

TOOL_INSTRUCTION = (
    "You can run Python. To do so, end your message with a ```python code block, and you will be shown its "
    "output. When you know the answer, put it in \\boxed{}."
)


async def single_turn(episode: Episode) -> float:
    return await episode.grade(await episode.generate())


async def retry(episode: Episode) -> float:
    """The last attempt's reward."""
    reward = await single_turn(episode)
    for _ in range(episode.max_turns - 1):
        if reward >= 1 or not await episode.tell("That is not right. Try again."):
            break
        reward = await single_turn(episode)
    return reward


async def python_tool(episode: Episode) -> float:
    """Only the last message is graded, so a program's output never counts as the answer."""
    message = await episode.generate()
    for _ in range(episode.max_turns - 1):
        programs = python_blocks(message.rpartition("</think>")[2])
        if not programs or "\\boxed" in message.rpartition("```")[2]:
            break
        if not await episode.tell(f"```output\n{await episode.python(programs[-1])}\n```"):
            break
        message = await episode.generate()
    return await episode.grade(message)


_BUILT_IN: dict[str, Workflow] = {each.__name__: each for each in (single_turn, retry, python_tool)}


def require_a_workflow(spec: str) -> None:
    if spec not in _BUILT_IN and not users_code.is_users(spec):
        raise UserError(
            f'rollout.workflow is "{spec}", but should be {", ".join(_BUILT_IN)} or FILE.py:NAME.'
        )


def load_workflow(spec: str) -> Workflow:
    if spec in _BUILT_IN:
        return _BUILT_IN[spec]
    workflow = users_code.load(spec, "rollout.workflow")
    if inspect.isfunction(workflow) and not inspect.iscoroutinefunction(workflow):
        raise UserError(f"rollout.workflow: {spec} must be an `async def` that takes an episode.")
    return workflow
