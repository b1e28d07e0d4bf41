"""Turns that this generator samples for other generators' groups."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from areal_bus.bus.link import Link
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.events import Sampled, SampleTurn
from areal_bus.images import ImageStore, ImageToken
from areal_bus.records import INT32
from areal_bus.rollout.moving.calls import Call, TimedEngine
from areal_bus.rollout.moving.pieces import pack_tokens, unpack_tokens
from areal_bus.rollout.stop_strings import Decode, ends_with_stop

Spawn = Callable[[Callable[[], Awaitable[object]]], asyncio.Task[None]]


@dataclass
class _Turn:
    call: Call
    request_key: str  # the latest. A new owner asks again, and finds the turn running or finished.
    task: asyncio.Task[None] = field(init=False)
    is_finished: bool = False


@dataclass
class _Guest:
    turns: dict[str, _Turn] = field(default_factory=dict)  # by call
    has_left: threading.Event = field(default_factory=threading.Event)


class Guests:
    def __init__(self, link: Link, engine: TimedEngine, decode: Decode, images: ImageStore) -> None:
        self.by_lease: dict[str, _Guest] = {}
        self._link, self._engine, self._decode, self._images = link, engine, decode, images

    def lengths(self) -> dict[str, int]:
        return {
            lease: sum(turn.call.length for turn in list(guest.turns.values()))
            for lease, guest in list(self.by_lease.items())
        }

    def calls(self) -> Iterator[Call]:
        return (turn.call for turn in self._turns())

    def take(self, request: SampleTurn, spawn: Spawn) -> None:
        guest, so_far = self.by_lease.setdefault(request.answer, _Guest()), unpack_tokens(request.so_far)
        turn = guest.turns.get(request.call)
        if turn and turn.call.length >= len(so_far.ids):
            turn.request_key = request.key
            if turn.is_finished:
                self._reply(turn)
            return
        if turn:  # a repeated request came before the former host's tokens
            turn.task.cancel()
        call = Call(request.answer.rpartition("/")[0], request.call, so_far)
        turn = guest.turns[request.call] = _Turn(call, request.key)
        turn.task = spawn(partial(self._sample, turn, request, guest.has_left))

    def release(self, leases: Iterable[str]) -> list[Call]:
        """Each unfinished turn goes back to its owner, with every token that it has."""
        calls = []
        for lease in self.by_lease.keys() & leases:
            guest = self.by_lease.pop(lease)
            guest.has_left.set()
            for turn in guest.turns.values():
                calls.append(turn.call)
                if not turn.is_finished:
                    turn.task.cancel()
                    self._reply(turn)
        return calls

    def repeat_replies(self) -> None:
        """Or an owner would hear of a turn that ended out of touch only when it next repeats its request."""
        for turn in self._turns():
            if turn.is_finished:
                self._reply(turn)

    def _turns(self) -> Iterator[_Turn]:
        return (turn for guest in self.by_lease.values() for turn in guest.turns.values())

    async def _sample(self, turn: _Turn, request: SampleTurn, has_left: threading.Event) -> None:
        stop = request.stop_strings
        sampling = Sampling(
            request.max_new_tokens,
            request.temperature,
            frozenset(request.stop_ids),
            request.seed,
            request.top_p,
            should_stop=partial(ends_with_stop, self._decode, stop) if stop else None,
            episode_has_ended=(lambda: True) if request.is_last else has_left.is_set,
            counts_nucleus=request.counts_nucleus,
            records_routing=request.records_routing,
        )
        prompt = await self._prompt_of(request)
        with self._link.meter.doing("generating"):
            await turn.call.run(self._engine, prompt, sampling)
        turn.is_finished = True
        self._reply(turn)

    async def _prompt_of(self, request: SampleTurn) -> ModelInput:
        ids: list[int] = np.frombuffer(request.raw_context_ids, INT32).tolist()
        for span in request.images:
            image = await self._images.get(span.digest)
            places = [place for place in range(span.start, span.end) if ids[place] == span.token]
            for index, place in enumerate(places):
                ids[place] = ImageToken(span.token, image, index)
        return ModelInput.of(ids)

    def _reply(self, turn: _Turn) -> None:
        tokens = pack_tokens(turn.call.tokens())
        self._link.send(Sampled(key=turn.request_key, tokens=tokens, is_finished=turn.is_finished))
