"""One episode's calls of the engine: their limits, their seeds, and the tree that records them."""

import asyncio
import threading
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import xxhash

from areal_bus.config.rollout import RolloutConfig
from areal_bus.engines.protocol import Completion, Engine, ModelInput, Sampling
from areal_bus.errors import RunFailed
from areal_bus.records import Activity
from areal_bus.rollout.calls import ContextOverflow, EpisodeEnded
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.stop_strings import cut_at_stop, ends_with_stop
from areal_bus.rollout.stuck.watch import Watch
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.system.meter import Meter

_TOKENS_PER_BRANCH = 3  # what its record takes in an event
_MOST_CALLS_WITHOUT_A_TOKEN = 1000  # more are a loop that goes nowhere, and are no longer progress


class EngineFailed(BaseException):
    """Not an Exception, so that no workflow swallows it, and it is not blamed on one."""


class Limits(NamedTuple):
    """Beside those of `rollout`, whose `max_new_tokens` an evaluation replaces."""

    context_tokens: int
    tree_tokens: int  # an answer's share of the event in which its group travels


class Turn(NamedTuple):
    context: list[int]
    completion: Completion
    text: str  # without the stop token or stop string
    stop_string: str | None
    is_cut_off: bool  # by a limit on tokens


@dataclass
class Sampler:
    name: str
    engine: Engine
    chat: Chat
    config: RolloutConfig
    sampling: Sampling
    limits: Limits
    meter: Meter
    activity: Activity
    watch: Watch | None

    def __post_init__(self) -> None:
        self.tree = EpisodeTree()
        self.engine_failure: Exception | None = None
        self.overflow: str | None = None  # why the episode has ended for lack of room
        self.latest_text = ""  # of the latest reply that is trained on
        self._latest_is_truncated = False
        self._closed = threading.Event()  # the engine's caches keep it, and must not keep the episode
        self.first_prompt = 0  # its tokens, once a call has begun
        self._calls_at: Counter[int] = Counter()
        self._running: set[asyncio.Task[object]] = set()
        self._calls_without_a_token = 0

    @property
    def truncated(self) -> bool:
        return self._latest_is_truncated or self.overflow is not None

    def mark_truncated(self) -> None:
        self._latest_is_truncated = True

    def overflowed(self, reason: str) -> ContextOverflow:
        self.overflow = self.overflow or reason
        return ContextOverflow(self.overflow)

    def longest_path(self, prompt_tokens: int) -> int:
        """`prompt_tokens` counts only until a call has begun."""
        first_prompt = self.first_prompt or prompt_tokens
        return min(first_prompt + self.sampling.max_new_tokens, self.limits.context_tokens)

    def begin(self, prompt_tokens: int) -> None:
        self.first_prompt = self.first_prompt or prompt_tokens

    async def sample(
        self, context: list[int], longest: int, stop: Sequence[str] = (), stop_ids: Set[int] = frozenset()
    ) -> Turn:
        """It records nothing, so that a turn which nobody has seen is never trained on."""
        self.require_open()
        stop = [*self.config.stop, *stop]
        sampling = replace(
            self.sampling,
            max_new_tokens=longest,
            stop_ids=self.sampling.stop_ids | stop_ids,
            seed=self._next_seed(len(context) - self.first_prompt),
            should_stop=partial(ends_with_stop, self.chat.decode, stop) if stop else None,
            stop_strings=tuple(stop),
            episode_has_ended=(lambda: True) if self.config.is_single_turn else self._closed.is_set,
            counts_nucleus=self.config.top_p < 1 and self.sampling.top_p < 1,
        )
        task = asyncio.current_task()
        assert task
        self._running.add(task)
        try:
            completion = await self._generate(context, sampling)
            has_ended = completion.ids[-1] in sampling.stop_ids
            with self.waiting():
                text = await self.chat.text(completion.ids[:-1] if has_ended else completion.ids)
        finally:
            self._running.discard(task)
        text, stop_string = cut_at_stop(text, stop)
        self._calls_without_a_token = 0
        return Turn(context, completion, text, stop_string, not has_ended and stop_string is None)

    def record(self, turn: Turn, prompt_tokens: int, truncated: bool) -> list[int]:
        """Returns the ids of the turn's path."""
        tree, context = self.tree, turn.context
        known = tree.shared_tokens(context) if tree.tokens else prompt_tokens
        tokens = tree.tokens + len(context) - known + len(turn.completion.ids)
        if tokens + _TOKENS_PER_BRANCH * tree.branches > self.limits.tree_tokens:
            raise self.overflowed(f"The episode's branches would exceed {self.limits.tree_tokens} tokens.")
        self._latest_is_truncated = truncated
        return tree.add(context, turn.completion, prompt_tokens)

    def waiting(self) -> AbstractContextManager[None]:
        """Around each wait for the engine, the tokenizer or a grader, which the timeout leaves out."""
        self._calls_without_a_token += 1
        goes_nowhere = self._calls_without_a_token > _MOST_CALLS_WITHOUT_A_TOKEN
        return self.watch.waiting() if self.watch and not goes_nowhere else nullcontext()

    def require_open(self, what: str = "The model") -> None:
        if self._closed.is_set():
            raise EpisodeEnded(f"{what} was called after its workflow had returned.")

    def close(self) -> None:
        """A turn that the workflow left running would only waste the engine's time."""
        self._closed.set()
        for task in self._running:
            task.cancel()

    async def _generate(self, context: list[int], sampling: Sampling) -> Completion:
        try:
            with self.waiting(), self.meter.doing(self.activity):
                completion = await self.engine.generate(ModelInput.of(context), sampling)
            if sampling.counts_nucleus and len(completion.nucleus_sizes) != len(completion.ids):
                raise RunFailed("rollout.top_p needs each token's nucleus size, and this engine gives none.")
            return completion
        except Exception as error:
            self.engine_failure = error
            raise EngineFailed from error

    def _next_seed(self, position: int) -> int:
        """Calls at one position must differ, or branches from one context would be copies."""
        earlier = self._calls_at[position]
        self._calls_at[position] += 1
        return turn_seed(self.sampling.seed, f"{self.name}.{earlier}" if earlier else self.name, position)


def turn_seed(run_seed: int, answer: str, position: int) -> int:
    return xxhash.xxh64_intdigest(f"{run_seed}/{answer}/{position}".encode()) >> 1
