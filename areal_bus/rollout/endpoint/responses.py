"""OpenAI's Responses API."""

import time
from collections.abc import Iterator
from typing import ClassVar

from areal_bus.data.prompts import Messages
from areal_bus.rollout.calls import ChatReply, ChatRequest, Message, UnknownReply
from areal_bus.rollout.endpoint.chat_completions import OPENAI_HARMLESS
from areal_bus.rollout.endpoint.exchange import Json, Stored, arguments_text, event
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.requests.chats import checked, read_openai_tools, tool_call
from areal_bus.rollout.requests.fields import Fields, OtherFields
from areal_bus.rollout.requests.json_output import read_output_schema

_OTHERS = OtherFields(
    # max_tool_calls limits only hosted tools.
    harmless={*OPENAI_HARMLESS, "client_metadata", "max_tool_calls", "storage_routing"},
    neutral={"background": False, "top_logprobs": 0, "context_management": []},
)
_TEXT = OtherFields(overridden={"verbosity"})
_REASONING = OtherFields(overridden={"effort", "context", "mode"})
_ITEMS = ("message", "reasoning", "function_call", "function_call_output", "item_reference")
_PARTS = ("input_text", "output_text", "text", "refusal")


class Responses:
    KEEP_ALIVE: ClassVar[str] = ": keep-alive\n\n"

    def __init__(self, body: Fields, stored: Stored) -> None:
        self._stored, self._previous = stored, body.get("previous_response_id", str)
        if self._previous and self._previous not in stored.tools:
            message = f"Previous response with id '{self._previous:.100}' not found in this episode."
            raise UnknownReply(message, "previous_response_id")
        text = body.child("text")
        request = ChatRequest(
            _read_input(body, stored),
            **read_openai_tools(body),
            max_tokens=body.count("max_output_tokens"),
            model=body.get("model", str) or "",
            temperature=body.get("temperature", float),
            top_p=body.get("top_p", float),
            previous_id=self._previous.removeprefix("resp_") if self._previous else None,
            instructions=body.get("instructions", str),
            continues_last=False,
            output_schema=read_output_schema(text.child("format")),
        )
        self.streams = bool(body.get("stream", bool))
        reasoning = body.child("reasoning")
        self._summarises = any([reasoning.get("summary", str), reasoning.get("generate_summary", str)])
        self._metadata = body.data("metadata") or {}
        if "message.output_text.logprobs" in (body.get("include", list) or ()):
            body.refuse("include", "asks for logprobs, which this endpoint does not give")
        if body.one_of("truncation", ("auto", "disabled"), default="disabled") == "auto":
            warn_once("requests set truncation to auto, but an input that is too long is refused")
        reasoning.check_the_rest(_REASONING)
        text.check_the_rest(_TEXT)
        body.check_the_rest(_OTHERS)
        self.request = checked(request)

    def response(self, replies: list[ChatReply]) -> Json:
        (reply,), request = replies, self.request
        is_cut_off, name = reply.finish == "length", request.required_tool
        output = list(self._output(reply, "incomplete" if is_cut_off else "completed"))
        self._stored.tools[f"resp_{reply.id}"] = []  # a later request does not inherit them
        self._stored.items |= {item["id"]: item for item in output}
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "incomplete" if is_cut_off else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "model": request.model,
            "output": output,
            "instructions": request.instructions,
            "max_output_tokens": request.max_tokens,
            "metadata": self._metadata,
            "previous_response_id": self._previous,
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": {"type": "function", "name": name} if name else request.tool_choice,
            "tools": [{"type": "function", "strict": False, **tool["function"]} for tool in request.tools],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.sampled_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
            },
        }

    def events(self, response: Json) -> Iterator[str]:
        begun: Json = response | {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        events: list[tuple[str, Json]] = [
            ("created", {"response": begun}),
            ("in_progress", {"response": begun}),
        ]
        for index, item in enumerate(response["output"]):
            events += [(name, {"output_index": index, **data}) for name, data in _item_events(item)]
        # Even if its status is incomplete: after response.incomplete the SDK's stream helper raises.
        events.append(("completed", {"response": response}))
        for number, (name, data) in enumerate(events):
            yield event({"type": f"response.{name}", "sequence_number": number, **data})

    def error_event(self, error: Json) -> str:
        """The API documents the fields at the top, and its SDK raises only for those under "error"."""
        return event(error["error"] | error | {"type": "error", "sequence_number": 0})

    def _output(self, reply: ChatReply, status: str) -> Iterator[Json]:
        text, calls = reply.message["content"], reply.message.get("tool_calls", ())
        if reasoning := reply.message.get("reasoning_content"):
            yield {
                "type": "reasoning",
                "id": f"rs_{reply.id}",
                "summary": [{"type": "summary_text", "text": reasoning}] if self._summarises else [],
                "content": [{"type": "reasoning_text", "text": reasoning}],
            }
        if text or not calls:
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            yield {
                "type": "message",
                "id": f"msg_{reply.id}",
                "role": "assistant",
                "status": status,
                "content": [part],
            }
        for call in calls:
            yield {
                "type": "function_call",
                "id": f"fc_{call['id']}",
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": arguments_text(call["function"]["arguments"]),
                "status": "completed",
            }


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    empty: Json = {"arguments": "", "content": [], "summary": [], "status": "in_progress"}
    yield "output_item.added", {"item": {key: empty.get(key, value) for key, value in item.items()}}
    where = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"arguments": item["arguments"], "name": item["name"]}
    for part in item.get("summary", ()):
        yield from _part_events(
            part, where | {"summary_index": 0}, "reasoning_summary_part", "reasoning_summary_text"
        )
    for part in item.get("content", ()):
        yield from _part_events(part, where | {"content_index": 0}, "content_part", part["type"])
    yield "output_item.done", {"item": item}


def _part_events(part: Json, where: Json, part_name: str, text_name: str) -> Iterator[tuple[str, Json]]:
    logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
    yield f"{part_name}.added", where | {"part": part | {"text": ""}}
    yield f"{text_name}.delta", where | logprobs | {"delta": part["text"]}
    yield f"{text_name}.done", where | logprobs | {"text": part["text"]}
    yield f"{part_name}.done", where | {"part": part}


def _read_input(body: Fields, stored: Stored) -> Messages:
    if type(text := body.raw("input")) is str:
        return [{"role": "user", "content": text}]
    messages: Messages = []
    unused = dict(stored.items)  # each may be named once, or a small request could stand for a huge one
    for item in body.children("input"):
        kind = item.one_of("type", _ITEMS, default="message" if "role" in item.values else "item_reference")
        if kind == "item_reference":
            item = _stored_item(item, unused)
            kind = item.values["type"]
        if kind == "reasoning":
            if reasoning := _reasoning(item, unused):
                _reply(messages, "content", "tool_calls", "reasoning_content")["reasoning_content"] = (
                    reasoning
                )
        elif kind == "function_call":
            call = tool_call(
                item.require("call_id", str), item.require("name", str), item.json_data("arguments")
            )
            _reply(messages).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output = item.text("output", _PARTS)
            messages.append({"role": "tool", "content": output, "tool_call_id": item.require("call_id", str)})
        elif (role := item.one_of("role", ("system", "developer", "user", "assistant"))) == "assistant":
            _reply(messages, "content")["content"] = item.text("content", _PARTS, between="")
        elif item.raw("content") is None:
            item.refuse("content", "is required")
        else:
            messages.append(
                {"role": "user" if role == "user" else "system", "content": item.text("content", _PARTS)}
            )
    return messages


def _reply(messages: Messages, *still_without: str) -> Message:
    """One reply is several items. Returns the message that the next of them belongs to."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, still_without)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _reasoning(item: Fields, unused: dict[str, Json]) -> str:
    """Some clients keep only a reasoning item's id."""
    text = item.text("content", ("reasoning_text",), between="") or item.text("summary", ("summary_text",))
    if not text and (item.get("id", str) in unused or item.raw("encrypted_content")):
        return _stored_item(item, unused).text("content", ("reasoning_text",))
    return text


def _stored_item(reference: Fields, unused: dict[str, Json]) -> Fields:
    item = unused.pop(reference.require("id", str), None)
    return Fields(
        item or reference.refuse("id", "names no item of this episode, or one already named"), reference.path
    )
