"""The rewards that ask another model. Each is called as a user's function is."""

import importlib
from collections.abc import Callable
from typing import Any

from areal_bus.config.schema import Config


def create(spec: str, config: Config) -> Callable[..., Any]:
    """`spec` is one of MODEL_REWARDS. Its file is imported only now, and only in a grader."""
    function: Callable[..., Any] = importlib.import_module(f"areal_bus.rewards.{spec}").create(config)
    return function


async def require_a_judge(config: Config) -> None:
    """If the judge is among the rewards, a server must answer at its address."""
    if "judge" in config.reward.weights:
        from areal_bus.rewards.judge_client import JudgeClient  # or aiohttp would slow every command's start

        await JudgeClient(config.reward.judge).require_a_server()
