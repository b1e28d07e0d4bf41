"""Anthropic's Messages API."""

from collections.abc import Iterator
from itertools import groupby
from typing import ClassVar, Literal

from areal_bus.data.prompts import Messages as ChatMessages
from areal_bus.data.prompts import Tools
from areal_bus.rollout.calls import ChatReply, ChatRequest, Message, UnknownReply
from areal_bus.rollout.endpoint.exchange import Json, Stored, arguments_text, event
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.requests.chats import assistant_message, checked, read_stop, read_tool, tool_call
from areal_bus.rollout.requests.fields import Fields, OtherFields, joined
from areal_bus.rollout.requests.json_output import read_output_schema

_OTHERS = OtherFields(
    harmless={
        "billing_policy",
        "cache_control",
        "diagnostics",
        "inference_geo",
        "metadata",
        "resumption",
        "server_timeout_minutes",
        "service_tier",
        "speed",
    },
    overridden={"top_k", "thinking"},
    neutral={"mcp_servers": []},
)
_OUTPUT = OtherFields(overridden={"effort", "task_budget"})
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_STOP_REASONS = {
    "end": "end_turn",
    "tool_calls": "tool_use",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
}


class Messages:
    KEEP_ALIVE: ClassVar[str] = event({"type": "ping"})

    def __init__(self, body: Fields, stored: Stored) -> None:
        self._stored = stored
        messages, tools, previous = _read_messages(body), _read_tools(body), _previous_id(body, stored)
        system = body.text("system")
        if previous and (system or tools):
            body.refuse("system" if system else "tools", "is fixed when a thread is created")
        choice, output = body.child("tool_choice"), body.child("output_config")
        chosen = choice.one_of("type", _CHOICES, default="auto")
        request = ChatRequest(
            [{"role": "system", "content": system}, *messages] if system and messages else messages,
            stored.tools[previous] if previous else tools,
            _CHOICES[chosen],
            required_tool=choice.require("name", str) if chosen == "tool" else None,
            parallel_tool_calls=not choice.get("disable_parallel_tool_use", bool),
            max_tokens=body.count("max_tokens"),
            stop=read_stop(body, "stop_sequences"),
            model=body.get("model", str) or "",
            temperature=body.get("temperature", float),
            top_p=body.get("top_p", float),
            previous_id=previous and previous.removeprefix("msg_"),
            output_schema=read_output_schema(output.child("format")),
        )
        self.streams, self._in_thread = bool(body.get("stream", bool)), bool(body.raw("thread"))
        if body.child("context_management").raw("edits"):
            warn_once("requests set context_management, but the model sees all that they send")
        output.check_the_rest(_OUTPUT)
        body.check_the_rest(_OTHERS)
        self.request = checked(request)

    def response(self, replies: list[ChatReply]) -> Json:
        (reply,) = replies
        if self._in_thread:
            self._stored.tools[f"msg_{reply.id}"] = self.request.tools
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": list(_blocks(reply)),
            "stop_reason": _STOP_REASONS[reply.finish],
            "stop_sequence": reply.stop_string,
            "usage": {
                "input_tokens": reply.prompt_tokens - reply.reused_tokens,
                "cache_read_input_tokens": reply.reused_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": reply.sampled_tokens,
            },
        }

    def events(self, response: Json) -> Iterator[str]:
        usage, stop = response["usage"], {key: response[key] for key in ("stop_reason", "stop_sequence")}
        begun: Json = response | dict.fromkeys(stop) | {"content": [], "usage": usage | {"output_tokens": 0}}
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(response["content"]):
            empty, deltas = _in_deltas(block)
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": stop, "usage": usage})
        yield event({"type": "message_stop"})

    def error_event(self, error: Json) -> str:
        return event(error)


def _blocks(reply: ChatReply) -> Iterator[Json]:
    if reasoning := reply.message.get("reasoning_content"):
        # Some clients drop a block that has no signature.
        yield {"type": "thinking", "thinking": reasoning, "signature": reply.id}
    if text := reply.message["content"]:
        yield {"type": "text", "text": text}
    for call in reply.message.get("tool_calls", ()):
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _in_deltas(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a streamed block starts without, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments_text(block["input"])}]
    keys = [key for key in block if key != "type"]
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]


def _previous_id(body: Fields, stored: Stored) -> str | None:
    thread = body.child("thread")
    if thread.one_of("type", ("create", "continue"), default="create") == "create":
        return None
    if (previous := thread.require("previous_message_id", str)) not in stored.tools:
        raise UnknownReply(f'No thread of this episode has the message "{previous:.100}".')
    return previous


def _read_tools(body: Fields) -> Tools:
    tools = body.children("tools")
    for tool in tools:
        tool.one_of("type", ("custom",), default="custom")
    return [read_tool(tool, "input_schema") for tool in tools]


def _read_messages(body: Fields) -> ChatMessages:
    """Messages of one role in a row are one turn."""
    messages: ChatMessages = []
    given = body.children("messages")
    for role, turn in groupby(given, lambda message: message.one_of("role", ("user", "assistant", "system"))):
        blocks = [block for message in turn for block in _content(message)]
        messages += [_assistants(blocks)] if role == "assistant" else _others(role, blocks)
    return messages


def _content(message: Fields) -> list[Fields]:
    if message.raw("clear_at") not in (None, "never"):
        message.refuse("clear_at", "is not supported by this endpoint")
    if type(text := message.raw("content")) is str:
        return [Fields({"type": "text", "text": text})]
    if not message.require("content", list) and message.values["role"] != "assistant":
        message.refuse("content", "must not be empty")
    return message.children("content")


def _assistants(blocks: list[Fields]) -> Message:
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    calls = []
    for block in blocks:
        if (kind := block.one_of("type", (*texts, "tool_use"))) in texts:
            texts[kind].append(block.require(kind, str))
        else:
            calls.append(
                tool_call(block.require("id", str), block.require("name", str), block.data("input") or {})
            )
    return assistant_message("".join(texts["text"]), "".join(texts["thinking"]), calls)


def _others(role: str, blocks: list[Fields]) -> Iterator[Message]:
    for kind, run in groupby(blocks, lambda block: block.one_of("type", ("text", "tool_result"))):
        if kind == "text":
            yield {"role": role, "content": joined([block.require("text", str) for block in run], "\n")}
        else:
            yield from map(_tool_result, run)


def _tool_result(block: Fields) -> Message:
    text = block.text("content")
    if block.get("is_error", bool) and not text.lower().startswith("error"):
        text = f"Error: {text}"  # chat templates have no such flag
    return {"role": "tool", "content": text, "tool_call_id": block.require("tool_use_id", str)}
