"""Making a tiny model take as long as a larger one on a device of its own, with answers that grow."""

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tests.support.forking import fork_roles


class Pace(NamedTuple):
    """The time is spent asleep, so processes do not compete for cores."""

    step_s: float  # of one rank, for a batch
    cached_token_s: float  # in each round of decoding, so an answer costs as the square of its length
    first_length: int = 4
    growth: float = 0.0  # tokens with each group
    until: Path | None = None  # decoding is at full speed once this file exists


def slow_down(pace):
    """For `prepare`, in a command that supervises roles."""
    from areal_bus.engines.torch_engine import TorchEngine
    from areal_bus.learning.learner import Learner
    from areal_bus.rollout.moving.owned import MovableAnswer

    step, decode, generate = Learner.step, TorchEngine._step, MovableAnswer.generate

    def paced_step(self, *arguments):
        ends = time.monotonic() + pace.step_s / self.ranks.count
        metrics = step(self, *arguments)
        time.sleep(max(ends - time.monotonic(), 0))
        return metrics

    def paced_decode(self, arrived):
        cached = sum(len(generation.completion.ids) for generation in self._decoder.generations)
        if not (pace.until and pace.until.exists()):
            time.sleep(pace.cached_token_s * cached)
        return decode(self, arrived)

    async def growing(self, prompt, sampling):
        position = int(self.name.removeprefix("g").partition("/")[0])
        longest = min(sampling.max_new_tokens, int(pace.first_length + pace.growth * position))
        return await generate(self, prompt, replace(sampling, max_new_tokens=longest))

    Learner.step, TorchEngine._step, MovableAnswer.generate = paced_step, paced_decode, growing
    fork_roles()
