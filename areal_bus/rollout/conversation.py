"""One episode's calls with whole chats, whether they come from an agent over HTTP or from a workflow."""

import asyncio
import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal, NamedTuple

import structlog
import xxhash
from jinja2 import TemplateError

from areal_bus.data.prompts import split_prefill
from areal_bus.rollout.calls import CallRefused, ChatReply, ChatRequest, ContextOverflow, Message
from areal_bus.rollout.history import Call, Context, History, Prefix, new_id
from areal_bus.rollout.sampler import Sampler, Turn
from areal_bus.rollout.stop_strings import ids_within

log = structlog.get_logger()


class _Sampled(NamedTuple):
    context: Context
    turn: Turn
    message: Message
    kept_ids: list[int]  # those that a later request can go on from
    kept_text: str
    end: str
    limited_by: Literal["request", "turn", "path"]


@dataclass
class _Attempt:
    """A request, which its retries share."""

    sampling: asyncio.Task[_Sampled] | None  # None once the reply has been recorded
    reply: ChatReply | None = None
    waiting: int = 0


class Conversation:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._chat = sampler, sampler.chat
        self._history = History(sampler.chat.format)
        self._attempts: dict[int, list[_Attempt]] = {}
        self.replies = 0  # that are trained on
        self.latest_path: list[int] = []
        self.latest_text = ""  # the content of the latest reply that is trained on
        self._ids = 0

    async def complete(self, request: ChatRequest) -> ChatReply:
        """Raises CallRefused. If it is cancelled, it adds nothing."""
        return self._record(request, await self._sample(request))

    async def serve(self, request: ChatRequest, is_retry: bool) -> ChatReply:
        """As `complete`, but sampling goes on if it is cancelled, so that a retry gets the same reply.

        A reply is recorded when it is first returned. One that no client waits for is never trained on.
        """
        digest = xxhash.xxh3_128_intdigest(json.dumps(vars(request)).encode())
        attempts = self._attempts.setdefault(digest, [])
        if not (is_retry and attempts):
            attempts.append(_Attempt(asyncio.create_task(self._sample(request))))
        # Equal requests may run side by side. A retry belongs to one whose client has gone.
        attempt = max(reversed(attempts), key=lambda one: is_retry and not (one.waiting or one.reply))
        if attempt.sampling:
            attempt.sampling.add_done_callback(_ignore_failure)
            attempt.waiting += 1
            try:
                sampled = await asyncio.shield(attempt.sampling)
            finally:
                attempt.waiting -= 1
            attempt.reply, attempt.sampling = attempt.reply or self._record(request, sampled), None
        assert attempt.reply
        return attempt.reply

    def _is_trained(self, request: ChatRequest) -> bool:
        return not any(fnmatchcase(request.model, name) for name in self._sampler.config.untrained_models)

    async def _sample(self, request: ChatRequest) -> _Sampled:
        sampler = self._sampler
        sampler.require_open()
        if sampler.overflow:
            raise ContextOverflow(sampler.overflow)
        _warn_of_overrides(request, sampler)
        try:
            with sampler.waiting():
                context = await self._chat.thread(self._history.context, request)
        except TemplateError as error:
            raise CallRefused(f"The model's chat template refuses these messages: {error}") from None
        limits: dict[Literal["request", "turn", "path"], int | None] = {
            "request": request.max_tokens,
            "path": self._room(request, len(context.ids)),
            "turn": sampler.config.max_turn_tokens,
        }
        limited_by = min(limits, key=lambda name: limits[name] or 1 << 62)
        turn = await sampler.sample(context.ids, limits[limited_by] or 0, request.stop)
        with sampler.waiting():
            return await self._chat.thread(self._read, request, context, turn, limited_by)

    def _room(self, request: ChatRequest, tokens: int) -> int:
        sampler, context = self._sampler, self._sampler.limits.context_tokens
        if not self._is_trained(request):
            if tokens >= context:
                raise ContextOverflow(f"The request has {tokens} tokens, and the context holds {context}.")
            return min(context - tokens, sampler.sampling.max_new_tokens)
        if not sampler.first_prompt and tokens > (most := sampler.config.max_prompt_tokens):
            raise sampler.overflowed(
                f"The first prompt has {tokens} tokens, and rollout.max_prompt_tokens is {most}."
            )
        sampler.begin(tokens)
        if tokens >= (longest := sampler.longest_path(tokens)):
            raise sampler.overflowed(f"The request has {tokens} tokens. {_path_limit(longest)}")
        return longest - tokens

    def _read(
        self,
        request: ChatRequest,
        context: Context,
        turn: Turn,
        limited_by: Literal["request", "turn", "path"],
    ) -> _Sampled:
        """On the tokenizer's thread."""
        ids, end, decode = turn.completion.ids, "", self._chat.decode
        if turn.stop_string is not None:
            ids = ids_within(decode, ids, turn.text)
        elif not turn.is_cut_off:
            ids, end = ids[:-1], decode(ids[-1:])
        tools = [] if request.tool_choice == "none" else request.tools
        message = self._chat.format.parse(context.rendered, turn.text, end, tools)
        return _Sampled(context, turn, message, ids, decode(ids), end, limited_by)

    def _record(self, request: ChatRequest, sampled: _Sampled) -> ChatReply:
        sampler, context, turn = self._sampler, sampled.context, sampled.turn
        sampler.require_open()
        reused, message = sampler.tree.shared_tokens(context.ids), self._with_ids(request, sampled.message)
        if self._is_trained(request):
            path = sampler.record(turn, len(context.ids), turn.is_cut_off and sampled.limited_by != "request")
            if turn.is_cut_off and sampled.limited_by == "path":
                sampler.overflowed(_path_limit(len(path)))
            self.replies += 1
            self.latest_path, self.latest_text = path, message["content"]
        else:
            path = context.ids + turn.completion.ids
        earlier, prefill = split_prefill(context.messages)
        prompt, kept = Prefix.of(context.rendered.escaped.rstrip()), len(context.ids) + len(sampled.kept_ids)
        reply_id = self._new_id()
        self._history.add(
            reply_id, Call([*earlier, message], prompt, path, kept, sampled.kept_text, sampled.end)
        )
        if prefill:
            message = message | {"content": message["content"].removeprefix(prefill[0]["content"])}
        finish = _finish(turn, message)
        stop_string = turn.stop_string if finish == "stop_string" else None
        return ChatReply(
            reply_id, message, finish, stop_string, len(context.ids), len(turn.completion.ids), reused
        )

    def _with_ids(self, request: ChatRequest, message: Message) -> Message:
        calls = message.get("tool_calls", [])[: None if request.parallel_tool_calls else 1]
        return (
            message | {"tool_calls": [{"id": self._new_id(), **call} for call in calls]} if calls else message
        )

    def _new_id(self) -> str:
        """Not random, because some templates write a tool call's id into the prompt."""
        self._ids += 1
        return new_id(f"{self._sampler.name}/{self._ids}")


def _finish(turn: Turn, message: Message) -> Literal["end", "tool_calls", "stop_string", "length"]:
    if turn.is_cut_off:
        return "length"
    if message.get("tool_calls"):
        return "tool_calls"
    return "end" if turn.stop_string is None else "stop_string"


def _path_limit(tokens: int) -> str:
    return (
        f"The episode has ended at its limit of {tokens} tokens: the first prompt and rollout.max_new_tokens."
    )


def _ignore_failure(task: asyncio.Task[_Sampled]) -> None:
    """If its client has gone, asyncio would log it as never retrieved."""
    if not task.cancelled():
        task.exception()


def _warn_of_overrides(request: ChatRequest, sampler: Sampler) -> None:
    for name in ("temperature", "top_p"):
        if getattr(request, name) not in (None, getattr(sampler.sampling, name)):
            _say_overridden(name)


@cache
def _say_overridden(name: str) -> None:
    log.warning(f"an agent asks for a {name} of its own, but the run's is used, as training needs")
