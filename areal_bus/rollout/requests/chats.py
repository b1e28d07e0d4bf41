"""Messages and tools as Chat Completions and workflows give them, and the checks that all APIs share."""

from dataclasses import replace
from typing import Any

from areal_bus.data.prompts import Messages, Tools
from areal_bus.rollout.calls import CallRefused, ChatRequest, Message
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.requests.fields import MOST_ITEMS, Fields, JsonReader, plain_json

MOST_TOOLS = 512  # in a request, and calls in a message
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 256  # after each token, as many tokens are decoded as it has bytes
_ROLES = ("system", "developer", "user", "assistant", "tool")


def from_workflow(request: ChatRequest) -> ChatRequest:
    """Raises CallRefused, as the same request would over HTTP."""
    given = {"messages": request.messages, "tools": request.tools, "max_new_tokens": request.max_tokens}
    reader = JsonReader()
    body = Fields({name: plain_json(value, name, reader) for name, value in given.items()}, reader=reader)
    body.count("max_new_tokens")
    return checked(replace(request, messages=read_messages(body), tools=read_tools(body)))


def read_messages(body: Fields) -> Messages:
    messages: Messages = []
    unanswered: list[str] = []
    for given in body.children("messages"):
        role = given.one_of("role", _ROLES)
        if role == "assistant":
            message = _assistants(given, len(messages))
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
        else:
            if given.raw("content") is None and role != "tool":
                given.refuse("content", "is required")
            message = {"role": "system" if role == "developer" else role, "content": given.text("content")}
        if role == "tool" and (call_id := given.get("tool_call_id", str) or next(iter(unanswered), None)):
            message["tool_call_id"] = call_id
            if call_id in unanswered:
                unanswered.remove(call_id)
        if name := given.get("name", str):
            message["name"] = name
        messages.append(message)
    return messages


def _assistants(given: Fields, position: int) -> Message:
    for key in ("function_call", "audio"):
        if given.raw(key):
            given.refuse(key, "is not supported by this endpoint")
    content = given.text("content", ("text", "refusal"), between="") or given.get("refusal", str) or ""
    reasoning = (
        given.get("reasoning_content", str) or given.get("reasoning", str) or given.get("thinking", str)
    )
    calls = []
    for index, call in enumerate(given.children("tool_calls")):
        call.one_of("type", ("function",), default="function")
        function = call.child("function") if "function" in call.values else call
        call_id = call.get("id", str) or f"call_{position}_{index}"
        calls.append(tool_call(call_id, function.require("name", str), function.json_data("arguments")))
    return assistant_message(content, reasoning or "", calls)


def assistant_message(content: str, reasoning: str, calls: list[dict[str, Any]]) -> Message:
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {
        key: value for key, value in optional.items() if value
    }


def tool_call(call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(body: Fields) -> Tools:
    """Each may or may not be wrapped in {"function": ...}."""
    tools = []
    for given in body.children("tools"):
        given.one_of("type", ("function",), default="function")
        tools.append(
            read_tool(given.child("function") if "function" in given.values else given, "parameters")
        )
    return tools


def read_tool(given: Fields, schema_key: str) -> dict[str, Any]:
    if given.get("strict", bool):
        warn_once("tools set strict, but the model's arguments are not held to their schema")
    function = {
        "name": given.require("name", str) or given.refuse("name", "must not be empty"),
        "description": given.get("description", str) or "",
        "parameters": given.data(schema_key) or {"type": "object", "properties": {}},
    }
    if returned := given.data("return"):  # transformers describes a Python function with it
        function["return"] = returned
    for key in ("input_examples", "output_schema"):
        if given.raw(key):
            warn_once(f"tools set {key}, which the model is not shown")
    return {"type": "function", "function": function}


def read_openai_tools(body: Fields) -> dict[str, Any]:
    """The fields of a ChatRequest that concern tools."""
    tools, name = read_tools(body), None
    if type(body.raw("tool_choice")) is not dict:
        mode = body.one_of("tool_choice", ("auto", "none", "required"), default="auto")
    elif (choice := body.child("tool_choice")).one_of("type", ("function", "allowed_tools")) == "function":
        mode, name = "required", _chosen_name(choice)
    else:
        allowed = choice.child("allowed_tools") if "allowed_tools" in choice.values else choice
        mode, names = (
            allowed.one_of("mode", ("auto", "required")),
            {*map(_chosen_name, allowed.children("tools"))},
        )
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        if len(tools) < len(names):
            allowed.refuse("tools", "names a tool that is not among the request's tools")
    parallel = body.get("parallel_tool_calls", bool) is not False
    return {"tools": tools, "tool_choice": mode, "required_tool": name, "parallel_tool_calls": parallel}


def _chosen_name(choice: Fields) -> str:
    return (choice.child("function") if "function" in choice.values else choice).require("name", str)


def read_stop(body: Fields, key: str) -> tuple[str, ...]:
    stop = [value] if type(value := body.raw(key)) is str else body.get(key, list) or []
    if len(stop) > MOST_STOP_STRINGS:
        body.refuse(key, f"has {len(stop):,} strings, and the limit is {MOST_STOP_STRINGS}")
    if not all(type(text) is str and 0 < len(text) <= LONGEST_STOP_STRING for text in stop):
        body.refuse(key, f"must hold strings of 1 to {LONGEST_STOP_STRING} characters")
    return tuple(stop)


def checked(request: ChatRequest) -> ChatRequest:
    names = {tool["function"]["name"] for tool in request.tools}
    if not request.messages:
        raise CallRefused("The request has no messages.")
    calls = max(len(message.get("tool_calls", ())) for message in request.messages)
    for count, what in ((len(request.tools), "tools"), (calls, "calls in one message")):
        if count > MOST_TOOLS:
            raise CallRefused(f"The request has {count:,} {what}, and the limit is {MOST_TOOLS}.")
    if len(request.messages) > MOST_ITEMS:  # Anthropic's messages may each hold several
        raise CallRefused(f"The request has more than the limit of {MOST_ITEMS:,} messages and tool results.")
    if request.messages[-1].get("tool_calls"):
        raise CallRefused("The last message calls tools, so their results must follow it.")
    if len(names) < len(request.tools):
        raise CallRefused("Two tools have the same name.", "tools")
    if request.tool_choice == "required" and not names:
        raise CallRefused("tool_choice requires a call, but the request has no tools.", "tool_choice")
    if (name := request.required_tool) is not None and name not in names:
        raise CallRefused(f'tool_choice names "{name:.100}", which is not among the tools.', "tool_choice")
    return request
