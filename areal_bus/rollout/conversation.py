"""One episode's calls with whole chats, whether they come from an agent over HTTP or from a workflow."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import xxhash
from jinja2 import TemplateError

from areal_bus.rollout.calls import (
    CallRefused,
    ChatReply,
    ChatRequest,
    ContextOverflow,
    Message,
    TooManyCharacters,
)
from areal_bus.rollout.chat_images import ShownImage, with_shown_images
from areal_bus.rollout.episode_images import EpisodeImages
from areal_bus.rollout.history import Call, Context, History, new_id
from areal_bus.rollout.requests.chats import from_workflow
from areal_bus.rollout.requests.fields import warn_of_override
from areal_bus.rollout.requests.json_output import with_schema_shown
from areal_bus.rollout.sampler import Sampler, Turn
from areal_bus.rollout.stop_strings import ids_within

KEEP_ALIVE_S = 2.0
CHARACTERS_PER_TOKEN = 16  # four times what text has. A prompt with more would hold up the tokenizer.
_Limit = Literal["request", "turn", "path"]


class _Prompt(NamedTuple):
    context: Context
    longest: int  # the most tokens that a reply may have
    limited_by: _Limit


class _Sampled(NamedTuple):
    prompt: _Prompt
    turn: Turn
    message: Message
    kept_ids: list[int]  # those that a later request can go on from
    kept_text: str
    end: str
    reasoning_tokens: int


@dataclass(eq=False)
class _Attempt:
    """A request, which its retries share."""

    sampling: asyncio.Task[list[_Sampled]] | None = None  # None once the replies have been recorded
    replies: list[ChatReply] = field(default_factory=list)
    is_accepted: bool = False
    waiting: int = 0


class Conversation:
    def __init__(
        self, sampler: Sampler, prompt_json: str | None = None, images: Sequence[ShownImage] = ()
    ) -> None:
        """`prompt_json` and `images` are the task's."""
        self._sampler, self._chat = sampler, sampler.chat
        self._history = History(sampler.chat.format, prompt_json and with_shown_images(prompt_json, images))
        self.images = EpisodeImages(sampler.chat.images, sampler.waiting, images)
        self._attempts: dict[int, list[_Attempt]] = {}
        self.replies = 0  # that are trained on
        self.refusal: str | None = None  # why the endpoint refused a request, if it has not replied since
        self._ids = 0

    async def complete(self, request: ChatRequest) -> ChatReply:
        """For a workflow's own messages. Raises CallRefused. If it is cancelled, it adds nothing."""
        messages = await self.images.in_messages(request.messages, "messages")
        request = from_workflow(replace(request, messages=messages))
        return self._record(request, await self._sample(request, await self._prompt(request)))

    async def serve(
        self, request: ChatRequest, is_retry: bool, keep_alive: Callable[[], Awaitable[None]] | None = None
    ) -> list[ChatReply]:
        """As `complete`, but sampling goes on if it is cancelled, so that a retry gets the same replies.

        Replies are recorded when they are first returned. Those that no client waits for are never trained
        on. `keep_alive` is called now and then while they are sampled, once the prompt has been accepted.
        """
        attempt = self._attempt(request, is_retry)
        if sampling := attempt.sampling:
            attempt.waiting += 1
            try:
                while not (await asyncio.wait([sampling], timeout=keep_alive and KEEP_ALIVE_S))[0]:
                    if keep_alive and attempt.is_accepted:
                        await keep_alive()
            finally:
                attempt.waiting -= 1
            self._sampler.require_open()  # closing cancels the sampling
            for sampled in sampling.result()[len(attempt.replies) :]:  # a retry may have waited beside it
                attempt.replies.append(self._record(request, sampled))
            attempt.sampling = None
        return attempt.replies

    async def count(self, request: ChatRequest) -> int:
        """The tokens of the request's prompt. However many there are, the episode goes on."""
        try:
            return len((await self._context(request)).ids)
        except TooManyCharacters as error:
            raise ContextOverflow(self._too_many(error)) from None

    def _attempt(self, request: ChatRequest, is_retry: bool) -> _Attempt:
        digest = xxhash.xxh3_128_intdigest(json.dumps(vars(request)).encode())
        attempts = self._attempts.setdefault(digest, [])
        if is_retry and attempts:
            # Equal requests may run side by side. A retry belongs to one whose client has gone.
            return max(reversed(attempts), key=lambda one: (not one.replies, not one.waiting))

        def forget_if_failed(task: asyncio.Task[list[_Sampled]]) -> None:
            if task.cancelled() or task.exception():
                attempts.remove(attempt)

        attempts.append(attempt := _Attempt())
        attempt.sampling = asyncio.create_task(self._sample_all(request, attempt))
        attempt.sampling.add_done_callback(forget_if_failed)
        return attempt

    async def _sample_all(self, request: ChatRequest, attempt: _Attempt) -> list[_Sampled]:
        prompt = await self._prompt(request)
        attempt.is_accepted = True
        return await asyncio.gather(*(self._sample(request, prompt) for _ in range(request.choices)))

    def _is_trained(self, request: ChatRequest) -> bool:
        return not any(fnmatchcase(request.model, name) for name in self._sampler.config.untrained_models)

    async def _context(self, request: ChatRequest) -> Context:
        sampler = self._sampler
        if request.output_schema is not None:
            request = with_schema_shown(request, sampler.config)
        most_characters = CHARACTERS_PER_TOKEN * sampler.limits.context_tokens
        try:
            with sampler.waiting():
                return await self._chat.thread(self._history.context, request, most_characters)
        except TemplateError as error:
            raise CallRefused(f"The model's chat template refuses these messages: {error}") from None

    async def _prompt(self, request: ChatRequest) -> _Prompt:
        sampler = self._sampler
        sampler.require_open()
        if sampler.overflow:
            raise ContextOverflow(sampler.overflow)
        for name in ("temperature", "top_p"):
            if getattr(request, name) not in (None, getattr(sampler.sampling, name)):
                warn_of_override(name)
        try:
            context = await self._context(request)
        except TooManyCharacters as error:
            raise self._overflow(request, self._too_many(error)) from None
        given: dict[_Limit, int | None] = {
            "request": request.max_tokens,
            "path": self._room(request, len(context.ids)),
            "turn": sampler.config.max_turn_tokens,
        }
        limits = {name: tokens for name, tokens in given.items() if tokens is not None}
        limited_by = min(limits, key=limits.__getitem__)
        return _Prompt(context, limits[limited_by], limited_by)

    def _room(self, request: ChatRequest, tokens: int) -> int:
        sampler, context = self._sampler, self._sampler.limits.context_tokens
        if not self._is_trained(request):
            if tokens >= context:
                raise self._overflow(request, f"The context holds {context} tokens.", tokens, context - 1)
            return min(context - tokens, sampler.sampling.max_new_tokens)
        if not sampler.first_prompt and tokens > (most := sampler.config.max_prompt_tokens):
            reason = f"The first prompt has {tokens} tokens, and rollout.max_prompt_tokens is {most}."
            raise self._overflow(request, reason, tokens, most)
        if tokens >= (longest := sampler.longest_path(tokens)):
            reason = f"The request has {tokens} tokens. {self._path_limit(longest)}"
            raise self._overflow(request, reason, tokens, longest - 1)
        sampler.begin(tokens)
        return longest - tokens

    def _overflow(
        self, request: ChatRequest, reason: str, tokens: int | None = None, limit: int | None = None
    ) -> ContextOverflow:
        """It ends the episode, unless the request is one that is not trained on."""
        if self._is_trained(request):
            self._sampler.overflowed(reason)
        return ContextOverflow(reason, tokens, limit)

    def _path_limit(self, tokens: int) -> str:
        sampler = self._sampler
        is_context = tokens < (sampler.first_prompt or tokens) + sampler.sampling.max_new_tokens
        source = "the model's context" if is_context else "the first prompt and rollout.max_new_tokens"
        return f"The episode has ended at its limit of {tokens} tokens: {source}."

    def _too_many(self, error: TooManyCharacters) -> str:
        return (
            f"The prompt has {error.args[0]} characters, more than {CHARACTERS_PER_TOKEN} for each of the "
            f"{self._sampler.limits.context_tokens} tokens that the context holds. The context is at most "
            "rollout.max_prompt_tokens plus rollout.max_new_tokens."
        )

    async def _sample(self, request: ChatRequest, prompt: _Prompt) -> _Sampled:
        stop_ids = self._chat.format.call_stop_ids
        turn = await self._sampler.sample(prompt.context.ids, prompt.longest, request.stop, stop_ids)
        with self._sampler.waiting():
            return await self._chat.thread(self._read, request, prompt, turn)

    def _read(self, request: ChatRequest, prompt: _Prompt, turn: Turn) -> _Sampled:
        """On the tokenizer's thread."""
        ids, end, decode = turn.completion.ids, "", self._chat.decode
        if turn.stop_string is not None:
            ids = ids_within(decode, ids, turn.text)
        elif not turn.is_cut_off:
            ids, end = ids[:-1], decode(ids[-1:])
        tools = [] if request.tool_choice == "none" else request.tools
        message = self._chat.format.parse(prompt.context.rendered, turn.text, end, tools)
        text, reasoning = decode(ids), message.get("reasoning_content") or ""
        reasoning_tokens = (
            len(ids_within(decode, ids, "".join(text.partition(reasoning)[:2]))) if reasoning else 0
        )
        return _Sampled(prompt, turn, message, ids, text, end, reasoning_tokens)

    def _record(self, request: ChatRequest, sampled: _Sampled) -> ChatReply:
        sampler, turn, (context, _, limited_by) = self._sampler, sampled.turn, sampled.prompt
        sampler.require_open()
        self.refusal = None
        reused, message = sampler.tree.shared_tokens(context.ids), self._with_ids(request, sampled.message)
        if self._is_trained(request):
            path = sampler.record(turn, len(context.ids), turn.is_cut_off and limited_by != "request")
            if turn.is_cut_off and limited_by == "path":
                sampler.overflowed(self._path_limit(len(path)))
            self.replies += 1
            sampler.latest_text = message["content"]
        else:
            path = context.ids + turn.completion.ids
        earlier, prefill = request.split_prefill(context.messages)
        kept, reply_id = len(context.ids) + len(sampled.kept_ids), self._new_id()
        call = Call.of(context.rendered, [*earlier, message], path, kept, sampled.kept_text, sampled.end)
        self._history.add(reply_id, call)
        begun = prefill[0]["content"] if prefill else ""
        rest = message | {"content": message["content"].removeprefix(begun)}
        finish = _finish(turn, message)
        stop_string = turn.stop_string if finish == "stop_string" else None
        tokens = len(context.ids), len(turn.completion.ids), reused, sampled.reasoning_tokens
        return ChatReply(reply_id, rest, message, finish, stop_string, *tokens)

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
