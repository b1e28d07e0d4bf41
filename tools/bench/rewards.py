"""The rewards that both sides of a comparison use."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from areal_bus import Config
from areal_bus.rewards.math import math_reward

VARYING = f"{Path(__file__).resolve()}:varying"  # as a loaded config spells it


def varying(response: str, answer: Any) -> float:
    """The math reward, and a little that depends on the text, so that no group can be skipped."""
    return math_reward(response, answer) + zlib.crc32(response.encode()) / 2**32 / 10


def trl_reward(config: Config) -> Callable[..., list[float]]:
    """It can be pickled, because TRL's async trainer grades in another process."""
    return partial(
        _reward, {"auto": math_reward, "math": math_reward, VARYING: varying}[str(config.reward.function)]
    )


def _reward(
    score: Callable[[str, Any], float], completions: list[Any], answer: list[str], **_: Any
) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [score(completion[0]["content"], reference) for completion, reference in pairs]
