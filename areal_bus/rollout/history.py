"""Finding the earlier call that a request goes on from, so that its sampled ids are used again.

A request holds text, and tokenising the model's own text again may give other ids. So where the request
repeats a reply, and the template writes that reply as the model did but for formatting, the context is that
call's ids and then the rest of the rendered text. Where the client or the template has really changed the
history, the context is what they made of it, because that is what the model will see once it is deployed.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

from areal_bus.data.prompts import Messages, Tools
from areal_bus.rollout.calls import ChatRequest, Message, TooManyCharacters, UnknownReply
from areal_bus.rollout.chat_format import ChatFormat, Rendered
from areal_bus.rollout.control_tokens import after_text, unescaped
from areal_bus.rollout.plain_format import answered_calls
from areal_bus.rollout.task_prompt import TaskPrompt
from areal_bus.rollout.template import reasoning_tags

_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # the only form that Mistral's templates take


class Prefix(NamedTuple):
    """Stands for a prompt's text. Keeping that of every call would take memory that grows with its square."""

    length: int
    digest: int

    @classmethod
    def of(cls, text: str) -> "Prefix":
        return cls(len(text), xxhash.xxh3_128_intdigest(text.encode()))


@dataclass(eq=False)
class Call:
    messages: Messages  # with the reply last, and without the request's instructions
    prompt: Prefix  # up to the start of the reply
    path: list[int]
    kept_tokens: int  # of the path, those of the context and of `text`
    text: str  # the reply as the prompt began it and the model wrote it, up to its stop token or stop string
    end: str  # that stop token
    continuations: int = 0

    def __post_init__(self) -> None:
        self.last_ids = self.path[self.kept_tokens :]  # now, since the path may grow

    @classmethod
    def of(
        cls, rendered: Rendered, messages: Messages, path: list[int], kept_tokens: int, text: str, end: str
    ) -> "Call":
        """`text` is that of the sampled tokens that are kept."""
        prompt = Prefix.of(rendered.escaped.removesuffix(rendered.begun).rstrip())
        return cls(messages, prompt, path, kept_tokens, unescaped(rendered.begun) + text, end)


class Context(NamedTuple):
    messages: Messages  # without the request's instructions
    rendered: Rendered
    ids: list[int]


class History:
    """One episode's calls."""

    def __init__(self, chat_format: ChatFormat, prompt_json: str | None = None) -> None:
        """`prompt_json` is the task's."""
        self._format, self._prompt_json = chat_format, prompt_json
        self._by_id: dict[str, Call] = {}
        self._by_messages: dict[int, list[Call]] = defaultdict(list)

    def add(self, reply_id: str, call: Call) -> None:
        self._by_id[reply_id] = call
        *_, digest = _digests(call.messages)
        self._by_messages[digest].append(call)

    def context(self, request: ChatRequest, most_characters: int | None = None) -> Context:
        """Raises CallRefused, TemplateError or TooManyCharacters."""
        named = self._by_id.get(request.previous_id) if request.previous_id else None
        if request.previous_id and not named:
            raise UnknownReply(f'No reply of this episode has the id "{request.previous_id:.100}".')
        finished, prefill = request.split_prefill(request.messages)  # a prefill counts to the letter
        messages = self._with_our_replies((named.messages if named else []) + finished, named) + prefill
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        rendered = self._render(system + messages, request)
        if most_characters and len(rendered.escaped) > most_characters:
            raise TooManyCharacters(len(rendered.escaped))
        repeated = set(map(id, messages))

        def nearness(call: Call) -> tuple[int, bool, int, int]:
            return call.prompt.length, id(call.messages[-1]) in repeated, len(call.text), -call.continuations

        for call in sorted(self._with_a_prompt_that_begins(rendered.escaped), key=nearness, reverse=True):
            rest = self._after(call, id(call.messages[-1]) in repeated, rendered.escaped, request.tools)
            if rest is not None:
                call.continuations += 1
                return Context(messages, rendered, self._continued(call, rest))
        return Context(messages, rendered, self._format.encode_prompt(rendered))

    def _continued(self, call: Call, rest: str) -> list[int]:
        ids, stopped_at = call.path[: call.kept_tokens], self._format.decode(call.last_ids)
        is_put_back = not call.end and stopped_at.strip() and rest.startswith(stopped_at)  # a stop string
        if is_put_back and not self._format.has_control_token_across(rest, 0, len(stopped_at)):
            ids, rest = ids + call.last_ids, rest.removeprefix(stopped_at)
        return ids + self._format.encode_rest(rest)

    def _render(self, messages: Messages, request: ChatRequest) -> Rendered:
        if not (task := self._task):
            return self._format.render(messages, request)
        request = replace(request, tools=task.tools(request.tools))
        return self._format.render(task.messages(messages), request, task.prompt)

    @cached_property
    def _task(self) -> TaskPrompt | None:
        return TaskPrompt(self._prompt_json) if self._prompt_json else None

    def _with_our_replies(self, messages: Messages, named: Call | None) -> Messages:
        """Up to the last reply that they repeat, our own, whatever became of their spacing and ids."""
        known = [calls for digest in _digests(messages) if (calls := self._by_messages.get(digest))]
        if not known:
            return self._with_usable_ids(messages, {})
        their_ids = {call_id for message in messages for call_id in _call_ids(message)}

        def likelihood(call: Call) -> tuple[bool, int, int]:
            """Replies may be equal as messages and differ as tokens. Then each gets its own continuation."""
            same_ids = sum(
                call_id in their_ids for message in call.messages for call_id in _call_ids(message)
            )
            follows_named = named and call.messages[len(named.messages) - 1] is named.messages[-1]
            return bool(follows_named), same_ids, -call.continuations

        ours = max(known[-1], key=likelihood).messages
        our_ids: dict[str, list[str]] = defaultdict(list)  # a client may give all calls one id
        for theirs, call_id in zip(_call_ids(messages[len(ours) - 1]), _call_ids(ours[-1]), strict=True):
            our_ids[theirs].append(call_id)
        return ours + self._with_usable_ids(messages[len(ours) :], our_ids)

    def _with_usable_ids(self, messages: Messages, our_ids: dict[str, list[str]]) -> Messages:
        usable = str if self._format.takes_any_call_id else usable_id
        changed = []
        for message in messages:
            if message.get("tool_calls"):
                calls = [call | {"id": usable(call.get("id", ""))} for call in message["tool_calls"]]
                message, our_ids = message | {"tool_calls": calls}, {}
            elif (answered := message.get("tool_call_id")) is not None:
                ours = our_ids.get(answered)
                message = message | {"tool_call_id": ours.pop(0) if ours else usable(answered)}
            changed.append(message)
        return changed

    def _with_a_prompt_that_begins(self, escaped: str) -> Iterator[Call]:
        hasher, hashed = xxhash.xxh3_128(), 0
        for call in sorted(self._by_id.values(), key=lambda call: call.prompt.length):
            hasher.update(escaped[hashed : call.prompt.length].encode())
            hashed = call.prompt.length
            if hasher.intdigest() == call.prompt.digest and hashed <= len(escaped):
                yield call

    def _after(self, call: Call, is_repeated: bool, escaped: str, tools: Tools) -> str | None:
        """What follows the call's reply in this text. None if more than its formatting has been changed.

        A reply that is not repeated as a message may still be there as text. Clients continue one that was
        cut off, close one that ended at a stop string, and send reasoning back as part of the content.
        """
        prompt, from_reply = escaped[: call.prompt.length], escaped[call.prompt.length :]
        text = call.text.rstrip()
        exact = (text if call.end else call.text).lstrip()
        if not (is_repeated or unescaped(from_reply).lstrip().startswith(exact)):
            return None
        rest = after_text(from_reply, text)
        if rest is None:
            return self._after_same_calls(call, prompt, from_reply, tools)
        cut = len(from_reply) - len(rest)
        if self._format.has_control_token_across(from_reply, cut, cut):  # as "<" begins <|im_end|>
            return None
        if call.end and rest.lstrip().startswith(call.end):
            return rest.lstrip()
        if call.end and is_repeated and rest and not self._format.has_template:
            return call.end + rest  # with no template, nothing else would end the model's turn
        return rest.removeprefix(call.text[len(text) :]) if text and (is_repeated or not call.end) else None

    def _after_same_calls(self, call: Call, prompt: str, from_reply: str, tools: Tools) -> str | None:
        """The template writes calls in its own way: with arguments in another order, or other escapes."""
        if not (call.end and call.messages[-1].get("tool_calls")):
            return None
        written, end, following = from_reply.partition(call.end)
        written = unescaped(written)
        # An empty reasoning block that has come or gone changes no message, but is more than formatting.
        if not end or reasoning_tags(written) != reasoning_tags(call.text):
            return None
        before = Rendered(prompt)
        theirs, ours = (self._format.parse(before, text, end, tools) for text in (written, call.text))
        return end + following if ours.get("tool_calls") and _meaning(theirs) == _meaning(ours) else None


def usable_id(given: str) -> str:
    return given if _CALL_ID.fullmatch(given) else new_id(given)


def new_id(name: str) -> str:
    return xxhash.xxh64_hexdigest(name.encode())[:9]


def _call_ids(message: Message) -> list[str]:
    return [call.get("id", "") for call in message.get("tool_calls") or ()]


def _meaning(message: Message) -> str:
    """Clients trim the model's text and respace its arguments. Anyone else's text counts to the letter."""
    if message["role"] != "assistant":
        return json.dumps([message["role"], message.get("name"), message["content"]])
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [[function["name"], _with_whole_numbers(function["arguments"])] for function in functions]
    reasoning = message.get("reasoning_content") or ""
    return json.dumps([message["content"].strip(), reasoning.strip(), calls], sort_keys=True)


def _with_whole_numbers(value: Any) -> Any:
    """JavaScript sends 1.0 back as 1."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _digests(messages: Messages) -> Iterator[int]:
    """For each message, a hash of what it and all before it mean."""
    hasher = xxhash.xxh3_128()
    for message, answered in zip(messages, answered_calls(messages), strict=True):
        hasher.update(f"{_meaning(message)}{answered}".encode())
        yield hasher.intdigest()
