"""An episode: the model's turns, feedback and grading that make one answer."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import Engine, ModelInput, Sampling
from areal_bus.events import Grade, Reply, Score
from areal_bus.records import Activity, Progress, Task, pack_ids
from areal_bus.rollout.chat import Chat, Passage
from areal_bus.rollout.grading import GradingFailed, Requests, other_texts
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.rollout.transcript import Transcript
from areal_bus.system.meter import Meter
from areal_bus.users_code import is_users

_MOST_CALLS_WITHOUT_A_TOKEN = 1000  # more are a loop that goes nowhere, and are no longer progress


class EngineFailed(BaseException):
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
    progress: Progress | None = None  # of the run, when this group was started
    watchdog: Watchdog | None = None


class Episode:
    """What a workflow acts on."""

    def __init__(
        self, services: RolloutServices, name: str, task: Task, prompt: Passage, sampling: Sampling
    ) -> None:
        self._services, self._name, self._task = services, name, task
        self._prompt, self._sampling = prompt, sampling
        self._tokens = Transcript()
        self._last_passage = prompt
        self._told: list[tuple[str, str]] = []  # the text and role of messages that await the model's reply
        self._ids_by_turn: dict[str, list[int]] = {}
        self._turns = 2  # as verl counts them, from the prompt and the first reply on
        self._truncated = self._out_of_room = False
        self._requests = Requests(name, services.request, services.meter)
        self._graded: tuple[Grade, Score] | None = None  # the latest
        self._engine_failure: Exception | None = None
        watchdog = services.watchdog if is_users(services.config.rollout.workflow) else None
        self._watch = watchdog.episode(name, task.row) if watchdog else None
        self._calls_without_a_token = 0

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
        return 0 if self._out_of_room else self._sampling.max_new_tokens - len(self._tokens.ids)

    async def generate(self, max_new_tokens: int | None = None) -> str:
        """The model's next turn. Empty if there is no room for one. If cancelled, it adds nothing."""
        async with self._tokens.extending("generate"):
            limits = self.room, self._services.config.rollout.max_turn_tokens, max_new_tokens
            if (longest := min(limit for limit in limits if limit is not None)) <= 0:
                self._truncated = True
                await asyncio.sleep(0)  # or a loop that waits for more would block every other episode
                return ""
            seed = turn_seed(self._sampling.seed, self._name, len(self._tokens.ids))
            sampling = replace(self._sampling, max_new_tokens=longest, seed=seed)
            context = ModelInput(self._prompt.ids + self._tokens.ids)
            try:
                with self._waiting(), self._services.meter.doing(self._services.activity):
                    completion = await self._services.engine.generate(context, sampling)
            except Exception as error:
                self._engine_failure = error
                raise EngineFailed from error
            truncated = completion.ids[-1] not in sampling.stop_ids
            with self._waiting():
                text = await self._services.chat.text(completion.ids if truncated else completion.ids[:-1])
            # Only now, after the last await, so that a workflow that cancels never has an unseen turn.
            self._tokens.add_sampled(completion)
            self._calls_without_a_token = 0
            self._truncated, self._ids_by_turn[text] = truncated, completion.ids
            self._begin_reply()
            return text

    async def tell(self, text: str, role: str = "user") -> bool:
        """End the model's turn, and add a message. False if that would leave it no room to reply."""
        text = str(text)  # a tool's result may be a number, which is how a template would write it
        async with self._tokens.extending("tell"):
            # Messages in a row are rendered together, or an empty turn of the model's would lie between them.
            start = len(self._tokens.ids) - (len(self._last_passage.ids) if self._told else 0)
            last_id = self._tokens.ids[start - 1] if start else None
            stopped = last_id in self._sampling.stop_ids
            chat = self._services.chat
            with self._waiting():
                passage = await chat.next_turn(text, role, stopped, earlier=self._told, last_id=last_id)
            if added := self._add(passage, start):
                self._turns += not self._told
                self._told.append((text, role))
            return added

    async def append(self, text: str) -> bool:
        """Add text within the model's turn, with no template around it. False if there is no room."""
        async with self._tokens.extending("append"):
            with self._waiting():
                passage = await self._services.chat.passage(text)
            if added := self._add(passage, len(self._tokens.ids)):
                self._begin_reply()
            return added

    async def grade(self, response: str) -> float:
        counts_as_0 = self._truncated and self._services.config.reward.truncated != "grade"
        with self._waiting():
            request = await self._grade_request(response)
            score = Score(key=request.key, reward=0.0) if counts_as_0 else await self._requests.ask(request)
        if not score.error or request.in_group:
            self._graded = request, score
        if score.error:
            raise GradingFailed(score.error)
        return score.reward or 0.0  # there is none yet if a reward waits for the group

    async def python(self, program: str) -> str:
        """Run a program in a reward worker's sandbox, and return what it printed."""
        with self._waiting():
            score = await self._requests.ask(self._requests.make(program, run_as_python=True))
        if score.error:
            raise GradingFailed(score.error)
        return score.output or ""

    def _waiting(self) -> AbstractContextManager[None]:
        """Around each wait for the engine, the tokenizer or a grader, which the timeout leaves out."""
        self._calls_without_a_token += 1
        goes_nowhere = self._calls_without_a_token > _MOST_CALLS_WITHOUT_A_TOKEN
        return self._watch.waiting() if self._watch and not goes_nowhere else nullcontext()

    def _add(self, passage: Passage, start: int) -> bool:
        replaced = len(self._tokens.ids) - start
        if self._out_of_room or len(passage.ids) - replaced >= self.room:
            self._out_of_room = True
            return False
        self._last_passage = passage
        self._tokens.put_given(passage.ids, start)
        return True

    def _begin_reply(self) -> None:
        self._turns += bool(self._told)
        self._told = []

    async def _grade_request(self, response: str) -> Grade:
        services, prompt = self._services, self._prompt
        fields: dict[str, Any] = {"reasoning_opened": self._last_passage.in_reasoning}
        if any(map(is_users, services.config.reward.weights)):
            counts = {"turns": self._turns, "progress": services.progress}
            fields |= {"raw_prompt_ids": pack_ids(prompt.ids), "raw_response_ids": pack_ids(self._tokens.ids)}
            texts = await other_texts(services.chat, prompt, response, self._ids_by_turn.get(response))
            fields |= {"prompt": prompt.text, "details": texts.model_copy(update=counts)}
            fields["in_group"] = services.config.rollout.workflow == "single_turn"
        return self._requests.make(response, columns_json=self._task.columns_json, **fields)


def turn_seed(run_seed: int, answer: str, position: int) -> int:
    return xxhash.xxh64_intdigest(f"{run_seed}/{answer}/{position}".encode()) >> 1


Workflow = Callable[[Episode], Awaitable[float]]
