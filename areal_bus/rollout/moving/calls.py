"""One turn's tokens, which any engine can continue from their ids."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from uuid import uuid4

import structlog

from areal_bus.engines.protocol import Completion, Engine, ModelInput, Sampling
from areal_bus.rollout.moving.pieces import Piece, extend, part
from areal_bus.rollout.sampler import turn_seed

log = structlog.get_logger()


def is_finished(tokens: Completion, sampling: Sampling) -> bool:
    if not (ids := tokens.ids):
        return False
    is_stopped = ids[-1] in sampling.stop_ids or bool(sampling.should_stop and sampling.should_stop(ids))
    return is_stopped or len(ids) >= sampling.max_new_tokens


class TimedEngine:
    """Adds up each call's time in the engine, from which the controller works out its pace."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._count = 0, 0.0  # running calls, and an offset in seconds: as one, for other threads to read

    @property
    def answer_s(self) -> float:
        running, offset_s = self._count
        return running * time.monotonic() + offset_s

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        self._add(1)
        try:
            return await self._engine.generate(prompt, sampling)
        finally:
            self._add(-1)

    def _add(self, calls: int) -> None:
        running, offset_s = self._count
        self._count = running + calls, offset_s - calls * time.monotonic()


class Call:
    """One stint of a turn: the tokens that it inherited, and those that this engine adds."""

    def __init__(self, group: str, key: str, inherited: Completion) -> None:
        self.group, self.key = group, key
        self.saved = 0  # how many of its tokens the controller has been sent
        self._inherited, self._own = inherited, Completion()
        self._stint = uuid4().hex[:16]

    @property
    def length(self) -> int:
        return len(self._inherited.ids) + len(self._own.versions)

    def tokens(self, start: int = 0) -> Completion:
        """A copy. The engine's thread may be adding a token meanwhile."""
        inherited, own, tokens = self._inherited, self._own, Completion()
        for source, skip, end in (
            (inherited, start, len(inherited.ids)),
            (own, max(start - len(inherited.ids), 0), len(own.versions)),
        ):
            extend(tokens, source if source.routing and not start else part(source, skip, end))
        return tokens

    def new_piece(self) -> bytes:
        piece = Piece(self.key, self._stint, len(self._inherited.ids), self.saved, self.tokens(self.saved))
        self.saved += len(piece.tokens.ids)
        return piece.pack()

    async def run(self, engine: TimedEngine, prompt: ModelInput, sampling: Sampling) -> Completion:
        """Until the turn is finished. If it is cancelled, it keeps the tokens that it has."""
        if is_finished(self._inherited, sampling):
            return self.tokens()
        if ids := self._inherited.ids:
            prompt, sampling = replace(prompt, ids=[*prompt.ids, *ids]), _after(ids, sampling)
        self._own = await engine.generate(prompt, replace(sampling, on_start=self._follow))
        if self._own.routing:  # which comes only now, and for every token
            self.saved = 0
        if self._own.routes and ids:
            _warn_of_lost_routes()
        return self.tokens()

    def _follow(self, own: Completion) -> None:
        self._own = own


@cache
def _warn_of_lost_routes() -> None:
    log.warning("a turn that has moved keeps only its later tokens' experts. The trainer routes the others.")


def _after(ids: list[int], sampling: Sampling) -> Sampling:
    """It needs a new seed, or its tokens would come from the same random numbers as the first ones."""
    should_stop, whole = sampling.should_stop, list(ids)

    def should_stop_after(new: Sequence[int]) -> bool:
        """A stop string may begin in the inherited tokens."""
        whole.extend(new[len(whole) - len(ids) :])
        return bool(should_stop and should_stop(whole))

    return replace(
        sampling,
        max_new_tokens=sampling.max_new_tokens - len(ids),
        seed=turn_seed(sampling.seed, "continued", len(ids)),
        should_stop=should_stop_after if should_stop else None,
    )
