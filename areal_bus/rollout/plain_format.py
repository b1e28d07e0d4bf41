"""Tools, calls and results as messages' text, for a model whose chat template has no calls to read."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from areal_bus.data.prompts import TOOLS_HEADING, Messages, Tools, first_question, listing
from areal_bus.rollout.calls import Message

_EXAMPLE = '<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
_ROWS_LISTING = re.compile(rf"({TOOLS_HEADING}\n(?:\{{.*\}}\n)+)\n")


def in_plain_format(messages: Messages, tools: Tools | None) -> Messages:
    if not tools and not any(message.get("tool_calls") for message in messages):
        return messages
    plain: Messages = []
    after_a_result = False
    messages = _with_results_in_order(messages)
    for message in with_instructions(messages, tools) if tools else messages:
        is_result, content = message["role"] == "tool", with_calls_written(message)
        message = {key: value for key, value in message.items() if key != "tool_calls"}
        if is_result:
            message, content = {"role": "user"}, f"<tool_response>\n{content}\n</tool_response>"
        if after_a_result and message["role"] == "user":
            content = plain.pop()["content"] + "\n" + content
        plain.append(message | {"content": content})
        after_a_result = is_result
    return plain


def with_instructions(messages: Messages, tools: Tools, example: str = _EXAMPLE) -> Messages:
    """The tools and an example of a call go before the user's first words."""
    index, listed = first_question(messages), listing(tools)
    before, after = "", messages[index]["content"]
    # A row that was made text when it was read lists its tools already.
    if (own := _ROWS_LISTING.search(after)) and listed.startswith(own[1]):
        before, after = after[: own.start()], after[own.end() :]
    content = f"{before}{listed}To call one, write:\n{example}\n\n{after}"
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def with_calls_written(message: Message) -> str:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    written = [{"name": one.get("name"), "arguments": one.get("arguments", {})} for one in functions]
    calls = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in written]
    return "\n".join(filter(None, [message["content"], *calls]))


def answered_calls(messages: Messages) -> Iterator[int]:
    """For each result, the place of its call within that call's turn, and for other messages -1.

    A client may give all calls one id, or lose the ids. Results then go to the calls in order.
    """
    unanswered: dict[int, str | None] = {}
    for message in messages:
        if message["role"] == "assistant":
            unanswered = {place: call.get("id") for place, call in enumerate(message.get("tool_calls") or ())}
        place = -1
        if message["role"] == "tool" and unanswered:
            named = (place for place, call_id in unanswered.items() if call_id == message.get("tool_call_id"))
            del unanswered[place := next(named, next(iter(unanswered)))]
        yield place


def _with_results_in_order(messages: Messages) -> Messages:
    """The format has no ids, so only their order pairs results with calls."""
    runs = groupby(zip(answered_calls(messages), messages, strict=True), lambda pair: pair[0] >= 0)
    return [message for _, run in runs for _, message in sorted(run, key=lambda pair: pair[0])]
