"""Rows for supervised training: a prompt, and the replies that the model should learn to write."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from areal_bus.config.data import DataConfig
from areal_bus.data.backslashes import restored
from areal_bus.data.columns import ANSWER_KEYS, OTHER_PROMPT_KEYS, PROMPT_KEYS, lookup, plain_name, quoted
from areal_bus.data.layouts import Reading, parse_row
from areal_bus.data.messages import read_chat
from areal_bus.data.prompts import Messages, split_prefill
from areal_bus.data.questions import RESTORED, template_columns
from areal_bus.data.references import BadRow
from areal_bus.data.targets import keys_to_try

RESPONSE_KEYS = ("response", "completion", "output")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}
_SURROGATE = re.compile("[\ud800-\udfff]")
Row = dict[str, Any]


class _Parts(NamedTuple):
    asked: Row  # the row, with a finished chat cut before its replies
    chat_key: str | None  # if the prompt is the start of a finished chat, the column of that chat
    replies: Messages
    key: str  # the column of the replies


def parse_demonstration(
    row: Row, config: DataConfig, graders: frozenset[str], fits: Mapping[str, int] | None, held_out: bool
) -> Reading:
    """As `parse_row`. A held-out row that can be graded has no replies, since the model writes its own."""
    if held_out:
        try:
            graded = _graded(row, config, graders, fits)
            return graded._replace(row=row if graded.tests else restored(row))
        except BadRow:
            has_replies = _response(row, config)[0] or _finished_chat(row, config)[0]
            if config.answer_key or lookup(row, *ANSWER_KEYS)[0] or not has_replies:
                raise
    parts = _split(row, config)
    _require_usable(parts, row, config)
    hidden = {"not_in_prompt": [*config.not_in_prompt, parts.key]}
    config = config.model_copy(update={"prompt_key": parts.chat_key} if parts.chat_key else hidden)
    try:  # a reference or tests can change how the question is put, and it should be put as in RL
        reading = parse_row(parts.asked, config, graders, fits)
    except BadRow:
        no_target = config.model_copy(update={"answer_key": None, "tests_key": None})
        reading = parse_row(parts.asked, no_target, frozenset(), fits)
    if reading.prompt_key == parts.key and not parts.chat_key:
        raise BadRow(f'"{parts.key}" is both the prompt and the response. Name another in data.prompt_key.')
    replies = restored(parts.replies)
    is_text = not (replies[1:] or any(map(replies[0].get, ("tool_calls", *_REASONING_KEYS))))
    if (reading.prompt.prefill or split_prefill(reading.prompt.messages)[1]) and not is_text:
        raise BadRow(f'"{parts.key}" must be text alone, since it goes on from a prefill.')
    if replies != parts.replies and RESTORED not in reading.remarks:
        reading.remarks.append(RESTORED)
    for role in sorted({message["role"] for message in reading.prompt.messages + replies} - _USUAL_ROLES):
        reading.remarks.append(f'a message with the role "{role}" is not learned, as only "assistant" is.')
    unread = {lookup(row, *keys_to_try(config.answer_key, ANSWER_KEYS))[0]} - template_columns(row, config)
    columns = (reading.columns - unread) | {parts.key if parts.key in row else parts.key.partition(".")[0]}
    return reading._replace(prompt=reading.prompt._replace(replies=replies), answer=None, columns=columns)


def without_replies(row: Row, config: DataConfig) -> Row:
    """So that the same question is found in two sets, whatever they reply to it."""
    with suppress(BadRow):
        parts = _split(row, config)
        if parts.chat_key:
            chat = parts.asked[parts.chat_key]
            return {config.prompt_key or "prompt": chat[0]["content"] if len(chat) == 1 else chat}
    return row


def _graded(row: Row, config: DataConfig, graders: frozenset[str], fits: Mapping[str, int] | None) -> Reading:
    """A finished chat is cut after its last question. Alpaca's "output" is a reply, and not a reference."""
    _require_no_leak(_response(row, config)[0], row, config)
    asked = dict(row)
    if own := _only_a_response(row, config):
        config = config.model_copy(update={"not_in_prompt": [*config.not_in_prompt, own]})
        if graders:  # a user's own reward gets it as `answer`, as it does in RL
            asked.pop(own, None)
    with suppress(BadRow):
        return parse_row(asked, config, graders, fits)
    key, chat = _finished_chat(row, config)
    if key and (questions := [n for n, message in enumerate(chat) if message["role"] == "user"]):
        asked[key], config = chat[: questions[-1] + 1], config.model_copy(update={"prompt_key": key})
    return parse_row(asked, config, graders, fits)


def _response(row: Row, config: DataConfig) -> tuple[str | None, Any]:
    return lookup(row, *keys_to_try(config.response_key, RESPONSE_KEYS))


def _only_a_response(row: Row, config: DataConfig) -> str | None:
    """The response's column, unless that is the reference's too."""
    key, _ = _response(row, config)
    references = map(plain_name, keys_to_try(config.answer_key, ANSWER_KEYS))
    return None if key is None or plain_name(key) in references else key


def _finished_chat(row: Row, config: DataConfig) -> tuple[str | None, Messages]:
    """The first of the prompt's columns that holds a chat whose last message is the assistant's."""
    for name in keys_to_try(config.prompt_key, PROMPT_KEYS):
        key, value = lookup(row, name)
        if key and (chat := read_chat(value)) and chat[-1]["role"] == "assistant":
            return key, chat
    return None, []


def _split(row: Row, config: DataConfig) -> _Parts:
    key, value = _response(row, config)
    chat_key, chat = _finished_chat(row, config)
    continues_a_prefill = config.prefill and value not in (None, "", [])
    if chat_key and not (key and config.response_key) and not continues_a_prefill:
        return _split_chat(row, chat_key, chat)
    if key is None:
        raise _no_response(row, config)
    replies = _as_replies(value, key)
    if replies[0]["role"] != "assistant":  # the whole chat again, as preference data has it
        return _split_chat(row, key, replies)
    return _Parts(row, None, replies, key)


def _split_chat(row: Row, key: str, chat: Messages) -> _Parts:
    """The prompt is what an episode would start with. A greeting before any question is a part of it."""
    roles = [message["role"] for message in chat]
    asked_at = next((n for n, role in enumerate(roles) if role not in ("system", "assistant")), len(roles))
    if "assistant" not in roles[asked_at:]:
        raise BadRow(f'"{key}" has no message of the assistant\'s that follows a question.')
    start = roles.index("assistant", asked_at)
    return _Parts(row | {key: chat[:start]}, key, chat[start:], key)


def _as_replies(value: Any, key: str) -> Messages:
    if value in (None, []) or (isinstance(value, float) and math.isnan(value)):  # as pandas leaves a gap
        raise BadRow(f'"{key}" is empty, so there is nothing to learn.')
    if chat := read_chat([value] if isinstance(value, dict) else value):
        return chat
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f'"{key}" must be text, or a list of messages with a "role" and a "content".')
    return [{"role": "assistant", "content": str(value)}]


def _no_response(row: Row, config: DataConfig) -> BadRow:
    if config.response_key:
        return BadRow(f'no column "{config.response_key}" for the response. The columns are {quoted(row)}.')
    key, value = lookup(row, *keys_to_try(config.prompt_key, (*PROMPT_KEYS, *OTHER_PROMPT_KEYS)))
    others = [name for name in row if name != key]
    if key is None and len(others) == 1:
        return BadRow(f"a row needs both a prompt and a response, and its only column is {quoted(row)}.")
    if isinstance(value, list) and not read_chat(value):
        return BadRow(f'"{key}" must be a list of messages, each with a "role" and text as its "content".')
    way_out = f"set data.response_key={others[0] if len(others) == 1 else 'COLUMN'}"
    if chat := read_chat(value):
        return BadRow(
            f'"{key}" ends with a "{chat[-1]["role"]}" message, and there is no "response". End the chat '
            f"with the assistant's message{f', or {way_out}' if others else ''}."
        )
    way_out = f'add "response", or {way_out}' if others else 'add "response"'
    return BadRow(f"no response to learn from. The columns are {quoted(row)}; {way_out}.")


def _require_usable(parts: _Parts, row: Row, config: DataConfig) -> None:
    key, replies = parts.key, parts.replies
    _require_no_leak(None if plain_name(key) == "prompt" else key, row, config)
    if replies[-1]["role"] != "assistant":
        raise BadRow(f'"{key}" ends with a "{replies[-1]["role"]}" message, and not with the assistant\'s.')
    turns = [message for message in replies if message["role"] == "assistant"]
    if any(turn.get("weight", 1) not in (0, 1) for turn in turns):
        raise BadRow(f'"{key}" has a message whose "weight" is neither 0 nor 1.')
    if not (trained := [turn for turn in turns if turn.get("weight", 1)]):
        raise BadRow(f'every reply in "{key}" has a "weight" of 0, so there is nothing to learn.')
    for turn in trained:
        if not (turn["content"].strip() or any(map(turn.get, ("tool_calls", *_REASONING_KEYS)))):
            what = "has an empty message of the assistant's" if parts.chat_key or replies[1:] else "is empty"
            raise BadRow(f'"{key}" {what}, which would teach the model to say nothing.')
    if _SURROGATE.search(json.dumps(replies, ensure_ascii=False, default=str)):
        raise BadRow(f'"{key}" holds half of a surrogate pair, which is not a character.')


def _require_no_leak(key: str | None, row: Row, config: DataConfig) -> None:
    if key in template_columns(row, config):
        raise BadRow(f"data.prompt_template names {{{key}}}, which would put the response in the prompt.")
