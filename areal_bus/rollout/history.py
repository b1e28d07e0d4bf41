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
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from areal_bus.data.prompts import Messages, Tools
from areal_bus.rollout.calls import CallRefused, ChatRequest, Message
from areal_bus.rollout.chat_format import ChatFormat, Rendered
from areal_bus.rollout.control_tokens import after_text, unescaped

_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # the only form that Mistral's templates take
_TAG = re.compile(r"<[^<>\s]+>")


class Prefix(NamedTuple):
    """Stands for a prompt's text. Keeping that of every call would take memory that grows with its square."""

    length: int
    digest: int

    @classmethod
    def of(cls, text: str) -> "Prefix":
        return cls(len(text), xxhash.xxh3_128_intdigest(text.encode()))

    def begins(self, text: str) -> bool:
        return self == Prefix.of(text[: self.length])


@dataclass
class Call:
    messages: Messages  # with the reply last, and without the request's instructions
    prompt: Prefix
    path: list[int]
    kept_tokens: int  # of the path, those of the context and of `text`
    text: str  # the reply as the model wrote it, up to its stop token or stop string
    end: str  # that stop token
    continuations: int = 0


class Context(NamedTuple):
    messages: Messages  # without the request's instructions
    rendered: Rendered
    ids: list[int]


class History:
    """One episode's calls."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._by_id: dict[str, Call] = {}
        self._by_messages: dict[int, list[Call]] = defaultdict(list)

    def add(self, reply_id: str, call: Call) -> None:
        self._by_id[reply_id] = call
        *_, digest = _digests(call.messages)
        self._by_messages[digest].append(call)

    def context(self, request: ChatRequest) -> Context:
        """Raises CallRefused or TemplateError."""
        named = self._by_id.get(request.previous_id) if request.previous_id else None
        if request.previous_id and not named:
            raise CallRefused(f'No reply of this episode has the id "{request.previous_id:.100}".')
        messages, parents = self._with_our_replies(
            (named.messages if named else []) + request.messages, named
        )
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        rendered = self._format.render(system + messages, request)
        for parent in reversed(parents):
            if (rest := self._after(parent, rendered.escaped, request.tools)) is not None:
                parent.continuations += 1
                ids = parent.path[: parent.kept_tokens] + self._format.encode_rest(rest)
                return Context(messages, rendered, ids)
        return Context(messages, rendered, self._format.encode_prompt(rendered.escaped))

    def _with_our_replies(self, messages: Messages, named: Call | None) -> tuple[Messages, list[Call]]:
        """Put each reply back as we gave it, whatever the client has done to its spacing or its ids."""
        restored: Messages = []
        parents: list[Call] = []
        our_ids: dict[str, str] = {}
        for message, digest in zip(messages, _digests(messages), strict=True):
            their_ids = _call_ids(message)
            if candidates := self._by_messages.get(digest):
                # Replies may be equal as messages and differ as tokens. Then each gets its own continuation.
                parents.append(
                    max(
                        reversed(candidates),
                        key=lambda call: (
                            call is named,
                            _call_ids(call.messages[-1]) == their_ids,
                            -call.continuations,
                        ),
                    )
                )
                message = parents[-1].messages[-1]
            elif their_ids:
                calls = [call | {"id": usable_id(call["id"])} for call in message["tool_calls"]]
                message = message | {"tool_calls": calls}
            elif answered := message.get("tool_call_id"):
                message = message | {"tool_call_id": our_ids.get(answered) or usable_id(answered)}
            our_ids.update(zip(their_ids, _call_ids(message), strict=True))
            restored.append(message)
        return restored, parents

    def _after(self, call: Call, escaped: str, tools: Tools) -> str | None:
        """What follows the call's reply in this text. None if more than its formatting has been changed."""
        if not call.prompt.begins(escaped):
            return None
        from_reply = escaped[call.prompt.length :]
        rest = after_text(from_reply, call.text)
        if rest is None and call.end and call.messages[-1].get("tool_calls"):
            # The template writes arguments in its own way: in another order, or with other escapes.
            written, end, following = from_reply.partition(call.end)
            prompt, written = Rendered(escaped[: call.prompt.length]), unescaped(written)
            same_tags = _TAG.findall(written) == _TAG.findall(call.text)
            if end and same_tags:
                parsed = self._format.parse(prompt, written, end, tools)
                rest = end + following if _meaning(parsed) == _meaning(call.messages[-1]) else None
        if rest is not None and call.end and rest.lstrip().startswith(call.end):
            return rest.lstrip()
        return rest


def usable_id(given: str) -> str:
    return given if _CALL_ID.fullmatch(given) else new_id(given)


def new_id(name: str) -> str:
    return xxhash.xxh64_hexdigest(name.encode())[:9]


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls") or ()]


def _meaning(message: Message) -> list[object]:
    """Clients trim the model's text and respace its arguments. Anyone else's text counts to the letter."""
    if message["role"] != "assistant":
        return [message["role"], message["content"]]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [[function["name"], function["arguments"]] for function in functions]
    return [message["content"].strip(), (message.get("reasoning_content") or "").strip(), calls]


def _digests(messages: Messages) -> Iterator[int]:
    """For each message, a hash of what it and all before it mean."""
    hasher = xxhash.xxh3_128()
    for message in messages:
        hasher.update(json.dumps(_meaning(message), sort_keys=True).encode())
        yield hasher.intdigest()
