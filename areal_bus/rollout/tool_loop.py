"""Letting the model call plain Python functions until it answers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from areal_bus.data.prompts import Messages, Tools, tool_name
from areal_bus.rollout.calls import ContextOverflow, Message
from areal_bus.rollout.function_tool import Content, FunctionTool, WithImages
from areal_bus.rollout.notices import warn_once
from areal_bus.store.image_files import BadImage


async def run_tool_loop(
    chat: Callable[[Messages, Tools], Awaitable[Message]],
    messages: Messages,
    functions: Sequence[Callable[..., Any]],
    described: Tools,
    max_turns: int,
    with_images: WithImages | None = None,
) -> str:
    """Returns the text of the model's last reply. Each reply and result is appended to `messages`.

    `described` holds the row's tools, which take the place of their functions' own descriptions.
    """
    by_name, answer = _by_name(functions, described), ""
    in_row = set(map(tool_name, described))
    tools = described + [tool.describe() for name, tool in by_name.items() if name not in in_row]
    for turn in range(1, max_turns + 1):
        try:
            reply = await chat(messages, tools)
        except ContextOverflow:  # which has marked the answer as truncated
            break
        prefill = messages.pop() if messages[-1]["role"] == "assistant" else {}  # the reply begins with it
        answer = reply["content"].removeprefix(prefill.get("content") or "")
        messages.append(reply)
        if not reply.get("tool_calls") or turn == max_turns:
            break
        messages += await asyncio.gather(
            *(_result(by_name, call, with_images) for call in reply["tool_calls"])
        )
    return answer


def _by_name(functions: Sequence[Callable[..., Any]], described: Tools) -> dict[str, FunctionTool]:
    if callable(functions):
        raise TypeError("use_tools takes a list of functions. Put this one in a list.")
    by_name: dict[str, FunctionTool] = {}
    for tool in map(FunctionTool, functions):
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ValueError(f'Two tools are named "{tool.name}". Rename one, or set its __name__.')
    if missing := [name for name in map(tool_name, described) if name not in by_name]:
        raise ValueError(
            f'The row describes the tool "{missing[0]}", but use_tools got no function of that name.'
        )
    return by_name


async def _result(
    by_name: dict[str, FunctionTool], call: dict[str, Any], with_images: WithImages | None
) -> Message:
    name = call["function"]["name"]

    async def shown(result: Any) -> Content | None:
        try:
            return await with_images(result) if with_images else None
        except BadImage as error:
            warn_once("tool returned an image that is refused", f"the image of {name} {error}.")
            return f"Error: the image {error}."

    if name in by_name:
        content = await by_name[name].call(call["function"]["arguments"], shown)
    else:
        content = f'Error: there is no tool named "{name}". The tools are: {", ".join(by_name)}.'
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": _encodable(content)}


def _encodable(content: Content) -> Content:
    """A file's name may hold half a surrogate pair."""
    if isinstance(content, str):
        return content.encode(errors="backslashreplace").decode()
    return [part | {"text": _encodable(part["text"])} if "text" in part else part for part in content]
