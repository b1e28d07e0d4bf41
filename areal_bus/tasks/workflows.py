"""Episodes: how one answer comes to be."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import xxhash

from areal_bus.bus.events import Grade, Reply, Score
from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Engine, Sampling
from areal_bus.records import Answer, Task
from areal_bus.tasks.chat import Chat


class GradingFailed(Exception):
    pass


class Episode:
    """What a workflow acts on. It keeps the ids as they were sampled, with their logprobs and versions."""

    def __init__(
        self,
        name: str,
        task: Task,
        prompt_ids: list[int],
        sampling: Sampling,
        engine: Engine,
        chat: Chat,
        request: Callable[[Grade], Awaitable[Reply]],
    ) -> None:
        self._name, self._task, self._prompt_ids, self._sampling = name, task, prompt_ids, sampling
        self._engine, self._chat, self._request = engine, chat, request
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._truncated = False
        self._gradings = 0

    async def generate(self) -> str:
        written = len(self._ids)
        sampling = replace(
            self._sampling,
            max_new_tokens=self._sampling.max_new_tokens - written,
            seed=xxhash.xxh64_intdigest(f"{self._sampling.seed}/{self._name}/{written}".encode()) >> 1,
        )
        completion = await self._engine.generate(self._prompt_ids + self._ids, sampling)
        self._ids += completion.ids
        self._logprobs += completion.logprobs
        self._versions += completion.versions
        self._truncated = completion.ids[-1] not in sampling.stop_ids
        return await self._chat.text(completion.ids if self._truncated else completion.ids[:-1])

    async def grade(self, response: str) -> float:
        # An evaluation's leases recur after a controller's restart, so the name alone might get an old score.
        key = f"{self._name}/{self._gradings}/{xxhash.xxh32_hexdigest(response.encode(errors='replace'))}"
        self._gradings += 1
        score = await self._request(Grade(key=key, response=response, columns_json=self._task.columns_json))
        assert isinstance(score, Score)
        if score.reward is None:
            raise GradingFailed(score.error)
        return score.reward

    async def run(self, workflow: Callable[["Episode"], Awaitable[float]]) -> Answer:
        try:
            reward, error = await workflow(self), None
        except GradingFailed as failure:
            reward, error = None, str(failure)
        return Answer.of(
            self._ids, self._logprobs, self._versions, reward, truncated=self._truncated, error=error
        )


async def single_turn(episode: Episode) -> float:
    return await episode.grade(await episode.generate())


def sampling_for(config: Config, evaluation: bool, stop_ids: frozenset[int], room: int) -> Sampling:
    """`room` is what the prompt leaves of the model's context. Each episode derives its own seed."""
    if evaluation:
        longest, temperature, top_p = config.eval_max_new_tokens, config.eval_temperature, config.eval.top_p
    else:
        longest, temperature, top_p = config.rollout.max_new_tokens, config.rollout.temperature, 1.0
    return Sampling(min(longest, room), temperature, stop_ids, config.seed, top_p)
