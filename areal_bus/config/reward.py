"""The settings for what scores an answer."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from areal_bus.config.base import Count, Section, Sources, Text
from areal_bus.config.judge import ClassifierConfig, JudgeConfig


class RewardConfig(Section):
    function: Sources | Annotated[dict[Text, float], Field(min_length=1)] = "auto"
    """What scores an answer: `math`, `code`, `auto` (either, as each row needs), `judge`, `classifier`, or
    your own function as `FILE.py:NAME` or `module:NAME`. For a weighted sum, give `{function: weight}`."""
    truncated: Literal["grade", "wrong", "mask"] = "grade"
    """An answer cut off at the length limit is graded (`grade`), gets 0 (`wrong`) or is left out (`mask`)."""
    workers: Count = 1
    """Reward workers to start. `areal-bus launch` starts at least one on each node that generates."""
    processes: Count | None = None
    """Grading processes in each reward worker. `null` starts one for every four cores, from 1 to 16."""
    concurrency: Count = 64
    """Calls of an async reward that each reward worker has in flight."""
    timeout_s: PositiveFloat = 10.0
    """Seconds allowed for grading one answer. After that an async call is cancelled, any other has its
    grader killed, and the answer is left out."""
    memory_mb: Annotated[int, Field(ge=64)] | None = 8192
    """The most resident memory, in MB, for a grader and the processes that it starts. Beyond that it is
    killed, and the answer left out. `null` sets no limit."""
    judge: JudgeConfig = JudgeConfig()
    classifier: ClassifierConfig = ClassifierConfig()

    @property
    def judge_s(self) -> float:
        """The seconds that an answer may wait for the judge, beyond `timeout_s`."""
        return self.judge.timeout_s if "judge" in self.weights else 0.0

    @property
    def weights(self) -> dict[str, float]:
        if isinstance(self.function, dict):
            return self.function
        return dict.fromkeys([self.function] if isinstance(self.function, str) else self.function, 1.0)
