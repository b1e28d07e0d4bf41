"""Letting the model call plain Python functions."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from areal_bus.data.prompts import Messages, Tools
from areal_bus.rollout.calls import Message


async def run_tool_loop(
    chat: Callable[[Messages, Tools], Awaitable[Message]],
    messages: Messages,
    functions: Sequence[Callable[..., Any]],
    described: Tools,
    max_turns: int,
) -> str:
    from transformers.utils import get_json_schema

    by_name, tools = {one.__name__: one for one in functions}, described or [*map(get_json_schema, functions)]
    for _ in range(max_turns):
        messages.append(reply := await chat(messages, tools))
        if not reply.get("tool_calls"):
            break
        for call in reply["tool_calls"]:
            result = by_name[call["function"]["name"]](**call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
    return str(reply["content"])
