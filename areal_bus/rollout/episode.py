"""An episode: the model's turns, feedback and grading that make one answer."""

import json
import math
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Engine, ModelInput, Sampling
from areal_bus.events import Grade, Reply, Score
from areal_bus.records import NOT_SAMPLED, Activity, Answer, Task, pack_ids
from areal_bus.rewards.reasoning import opens_reasoning
from areal_bus.rollout.chat import Chat, Passage
from areal_bus.system.meter import Meter
from areal_bus.users_code import is_users


class GradingFailed(Exception):
    pass


class _EngineFailed(BaseException):
    """Not an Exception, so that no workflow swallows it, and it is not blamed on one."""


@dataclass(frozen=True)
class RolloutServices:
    """What all of a generator's episodes share."""

    config: Config
    engine: Engine
    chat: Chat
    workflow: "Workflow"
    context_tokens: int
    request: Callable[[Grade], Awaitable[Reply]]
    meter: Meter = field(default_factory=Meter)
    activity: Activity = "generating"  # what time in the engine counts as


class Episode:
    """What a workflow acts on. It keeps the ids as they were sampled, with their logprobs and versions."""

    def __init__(
        self, services: RolloutServices, name: str, task: Task, prompt: Passage, sampling: Sampling
    ) -> None:
        self._services, self._name, self._task = services, name, task
        self._prompt, self._sampling = prompt, sampling
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._last_passage = prompt
        self._truncated = self._out_of_room = False
        self._requests = 0
        self._parts: dict[str, float] = {}

    @property
    def row(self) -> dict[str, Any]:
        """The task's columns."""
        return dict(json.loads(self._task.columns_json))

    @property
    def max_turns(self) -> int:
        return self._services.config.rollout.max_turns

    @property
    def room(self) -> int:
        """The tokens that are left of the answer's limit."""
        return 0 if self._out_of_room else self._sampling.max_new_tokens - len(self._ids)

    async def generate(self, max_new_tokens: int | None = None) -> str:
        """The model's next turn. Empty if there is no room for one."""
        limits = self.room, self._services.config.rollout.max_turn_tokens, max_new_tokens
        if (longest := min(limit for limit in limits if limit is not None)) <= 0:
            self._truncated = True
            return ""
        seed = turn_seed(self._sampling.seed, self._name, len(self._ids))
        sampling = replace(self._sampling, max_new_tokens=longest, seed=seed)
        try:
            with self._services.meter.doing(self._services.activity):
                completion = await self._services.engine.generate(
                    ModelInput(self._prompt.ids + self._ids), sampling
                )
        except Exception as error:
            raise _EngineFailed from error
        self._ids += completion.ids
        self._logprobs += completion.logprobs
        self._versions += completion.versions
        self._truncated = completion.ids[-1] not in sampling.stop_ids
        return await self._services.chat.text(completion.ids if self._truncated else completion.ids[:-1])

    async def tell(self, text: str, role: str = "user") -> bool:
        """End the model's turn, and add a message. False if that would leave it no room to reply."""
        stopped = bool(self._ids) and self._ids[-1] in self._sampling.stop_ids
        return self._add(await self._services.chat.next_turn(text, role, stopped))

    async def append(self, text: str) -> bool:
        """Add text within the model's turn, with no template around it. False if there is no room."""
        return self._add(await self._services.chat.passage(text))

    async def grade(self, response: str) -> float:
        reward = self._services.config.reward
        if self._truncated and reward.truncated != "grade":
            self._parts = {}
            return 0.0
        fields: dict[str, Any] = {"columns_json": self._task.columns_json}
        if any(map(is_users, reward.weights)):
            fields["prompt"] = self._prompt.text
            fields |= {"raw_prompt_ids": pack_ids(self._prompt.ids), "raw_response_ids": pack_ids(self._ids)}
        score = await self._ask(response, reasoning_opened=opens_reasoning(self._last_passage.text), **fields)
        assert score.reward is not None
        self._parts = score.parts
        return score.reward

    async def python(self, program: str) -> str:
        """Run a program in a reward worker's sandbox, and return what it printed."""
        return (await self._ask(program, run_as_python=True)).output or ""

    def _add(self, passage: Passage) -> bool:
        if len(passage.ids) >= self.room:
            self._out_of_room = True
            return False
        self._last_passage = passage
        self._ids += passage.ids
        self._logprobs += [0.0] * len(passage.ids)
        self._versions += [NOT_SAMPLED] * len(passage.ids)
        return True

    async def _ask(self, text: str, **fields: Any) -> Score:
        # An evaluation's leases recur after a controller's restart, so the name alone might get an old score.
        key = f"{self._name}/{self._requests}/{xxhash.xxh32_hexdigest(text.encode(errors='replace'))}"
        self._requests += 1
        with self._services.meter.doing("awaiting_rewards"):
            score = await self._services.request(Grade(key=key, response=text, **fields))
        assert isinstance(score, Score)
        if score.error:
            raise GradingFailed(score.error)
        return score


def turn_seed(run_seed: int, answer: str, position: int) -> int:
    return xxhash.xxh64_intdigest(f"{run_seed}/{answer}/{position}".encode()) >> 1


Workflow = Callable[[Episode], Awaitable[float]]


async def run_episode(episode: Episode, mask_if_truncated: bool) -> Answer:
    """A failure in grading, or in a user's workflow, costs this answer and no more."""
    reward, error = None, None
    try:
        result: Any = await episode._services.workflow(episode)
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise TypeError(f"the workflow returned {result!r:.200}, not a finite reward")
        if not any(version != NOT_SAMPLED for version in episode._versions):
            raise ValueError("the workflow ended before the model had generated anything")
        reward = None if mask_if_truncated and episode._truncated else float(result)
    except _EngineFailed as failure:
        raise failure.__cause__ or failure from None
    except GradingFailed as failure:
        error = str(failure)
    except Exception:
        if not is_users(episode._services.config.rollout.workflow):
            raise
        error = traceback.format_exc()[-4000:]
    tokens = episode._ids, episode._logprobs, episode._versions
    return Answer.of(*tokens, reward, truncated=episode._truncated, error=error, parts=episode._parts)
