"""A group whose episodes run here, while each turn is sampled here or on another generator."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar
from uuid import uuid4

import xxhash

from areal_bus.bus.link import Link
from areal_bus.engines.protocol import Completion, ModelInput, Sampling
from areal_bus.events import Generate, HostLost, Move, Sampled, SampleTurn
from areal_bus.images import ImageStore, image_spans, images_in
from areal_bus.records import group_name, pack_ids
from areal_bus.rollout.moving.calls import Call, TimedEngine, is_finished
from areal_bus.rollout.moving.pieces import pack_tokens, unpack_tokens
from areal_bus.rollout.moving.saving import Saver

T = TypeVar("T")


@dataclass(frozen=True)
class OwnerServices:
    link: Link
    engine: TimedEngine
    saver: Saver
    images: ImageStore
    on_end: Callable[[], object]  # of an answer


class OwnedGroup:
    def __init__(self, services: OwnerServices, work: Generate) -> None:
        self.services, self.work, self.name = services, work, group_name(work.lease)
        self.saved: dict[str, Completion] = {}  # by call, until an episode makes that call again
        self.answers = [MovableAnswer(self, number, number in work.away) for number in range(work.answers)]

    async def read_saved(self) -> None:
        if self.work.continues:
            self.saved = await self.services.saver.read(self.name)

    def hear(self, event: Move | HostLost) -> None:
        self.answers[event.answer].interrupt(is_away=isinstance(event, Move))

    def end(self, number: int) -> None:
        self.answers[number].has_ended = True
        self.services.on_end()

    def calls(self) -> Iterator[Call]:
        return (call for answer in self.answers for call in answer.calls.values())

    def running(self) -> dict[str, int]:
        """The lengths of the answers that are sampled here."""
        return {
            answer.name: answer.length for answer in self.answers if not (answer.has_ended or answer.is_away)
        }

    def ended(self) -> dict[str, int]:
        return {answer.episode: answer.length for answer in self.answers if answer.has_ended}


class MovableAnswer:
    """Stands between one episode and the engine.

    Under a new owner the episode is played again from its start. Each call that is the same as before gets
    the tokens that it had, so a token is only ever used after the context in which it was sampled.
    """

    def __init__(self, group: OwnedGroup, number: int, is_away: bool) -> None:
        self.name, self.episode = f"{group.name}/{number}", f"{group.work.lease}/{number}"
        self.is_away, self.has_ended = is_away, False
        self.calls: dict[str, Call] = {}  # all but those that are running elsewhere
        self._group, self._services = group, group.services
        self._repeats: Counter[str] = Counter()
        self._interruptions: set[asyncio.Timeout] = set()

    @property
    def length(self) -> int:
        return sum(call.length for call in list(self.calls.values()))

    def interrupt(self, is_away: bool) -> None:
        if self.is_away != is_away:
            self.is_away = is_away
            while self._interruptions:
                self._interruptions.pop().reschedule(0)

    async def generate(self, prompt: ModelInput, sampling: Sampling) -> Completion:
        key = self._key_of(prompt, sampling)
        tokens, has_ended = self._group.saved.pop(key, Completion()), False
        while not (has_ended or is_finished(tokens, sampling)):
            if self.is_away:
                tokens, has_ended = await self._elsewhere(key, prompt, sampling, tokens)
                continue
            call = self.calls[key] = Call(self._group.name, key, tokens)
            if finished := await self._unless_interrupted(call.run(self._services.engine, prompt, sampling)):
                return finished
            self._services.saver.include_once([self.calls.pop(key)])
            tokens = call.tokens()
        call = self.calls[key] = Call(self._group.name, key, tokens)
        call.saved = call.length  # by whoever sampled them
        return call.tokens()

    async def _elsewhere(
        self, key: str, prompt: ModelInput, sampling: Sampling, tokens: Completion
    ) -> tuple[Completion, bool]:
        """The turn's tokens, and whether its host has ended it. If not, that has given it up or is lost."""
        started, request = time.monotonic(), self._request(key, prompt, sampling, tokens)
        if reply := await self._unless_interrupted(self._ask(prompt, request)):
            if reply.tokens is not None:
                return unpack_tokens(reply.tokens), reply.is_finished
            self.interrupt(is_away=False)
            # A late reply is to a repeated request, so the turn had a host whose last word we have missed.
            if time.monotonic() - started < self._services.link.config.bus.heartbeat_s:
                return tokens, False
        saved = (await self._services.saver.read(self._group.name)).get(key, tokens)
        return saved if len(saved.ids) > len(tokens.ids) else tokens, False

    async def _ask(self, prompt: ModelInput, request: SampleTurn) -> Sampled:
        await asyncio.gather(*map(self._services.images.put, set(images_in(prompt.ids))))
        reply = await self._services.link.request(request)
        assert isinstance(reply, Sampled)
        return reply

    async def _unless_interrupted(self, work: Awaitable[T]) -> T | None:
        """A timeout with no deadline is asyncio's way to cancel one part of a task."""
        interruption = asyncio.timeout(None)
        try:
            async with interruption:
                self._interruptions.add(interruption)
                return await work
        except TimeoutError:
            if not interruption.expired():
                raise
            return None
        finally:
            self._interruptions.discard(interruption)

    def _key_of(self, prompt: ModelInput, sampling: Sampling) -> str:
        """It has the group's version, so that an attempt that starts afresh takes no older tokens."""
        progress = self._group.work.progress
        limits = sampling.max_new_tokens, sorted(sampling.stop_ids), sampling.stop_strings
        facts = self.name, progress and progress.step, prompt.media, limits
        digest = xxhash.xxh3_128_hexdigest(repr(facts).encode() + pack_ids(prompt.ids))
        self._repeats[digest] += 1
        return f"{digest}.{self._repeats[digest]}"

    def _request(self, key: str, prompt: ModelInput, sampling: Sampling, tokens: Completion) -> SampleTurn:
        return SampleTurn(
            key=f"{self.episode}/{uuid4().hex}",
            answer=self.name,
            call=key,
            raw_context_ids=pack_ids(prompt.ids),
            images=image_spans(prompt.ids),
            so_far=pack_tokens(tokens),
            max_new_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed,
            stop_ids=sorted(sampling.stop_ids),
            stop_strings=list(sampling.stop_strings),
            is_last=sampling.episode_has_ended(),
            counts_nucleus=sampling.counts_nucleus,
            records_routing=sampling.records_routing,
        )
