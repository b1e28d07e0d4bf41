"""Chats and tools, from the forms in which data sets store them to the form that chat templates take."""

import re
from contextlib import suppress
from typing import Any

from areal_bus.data.columns import structured
from areal_bus.data.references import BadRow
from areal_bus.images import MARKER
from areal_bus.store.image_values import is_image_part

PLACEHOLDER = "<image>"
NO_IMAGES = (
    "this run reads no images. That takes a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct, and "
    "no teacher.model"
)
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TURN_KEYS = {
    "role",
    "content",
    "from",
    "value",
    "ground_truth",
    "tool_calls",
    "tool_call_id",
    "name",
    "weight",
}
_LOOKS_LIKE_A_CHAT = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """Like `read_chat`, for grading, which can do without a prompt that could not be trained on."""
    with suppress(BadRow):
        return read_chat(value)
    return None


def read_chat(value: Any) -> list[dict[str, Any]] | None:
    """Messages with a role and text, or None if the value is no chat. Raises BadRow for sound."""
    if isinstance(value, str) and not value.startswith("["):
        return None
    turns = structured(value)
    if isinstance(turns, str) and _LOOKS_LIKE_A_CHAT.fullmatch(turns):
        raise BadRow("its messages are stored as text that is not valid JSON. Write each backslash twice.")
    if isinstance(value, list) and value and all(map(_is_part, value)):
        turns = [{"role": "user", "content": value}]
    if not (isinstance(turns, list) and turns and all(map(_is_turn, turns))):
        return None
    messages = [_message(turn) for turn in turns]
    return messages if all(isinstance(message["content"], str) for message in messages) else None


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and ("type" in value or is_image_part(value)) and not _is_turn(value)


def is_dialogue(value: Any) -> bool:
    """Whether this is a list of turns, and not a list of rows that happen to have a "role" column."""
    if not (isinstance(value, list) and value):
        return False
    are_turns = all(_is_turn(turn) and turn.keys() <= _TURN_KEYS for turn in value)
    return are_turns and not any(turn.get("ground_truth") for turn in value[:-1])


def dialogue_row(turns: list[dict[str, Any]]) -> dict[str, Any]:
    """The columns of a row that is only a dialogue. Open-Reasoner-Zero's last turn holds the reference."""
    if "ground_truth" not in turns[-1]:
        return {"messages": turns}
    truth = turns[-1]["ground_truth"]
    *earlier, last = [{key: item for key, item in turn.items() if key != "ground_truth"} for turn in turns]
    is_the_models = (last.get("role") or last["from"]) in ("assistant", "gpt")
    return {
        "messages": earlier if is_the_models else [*earlier, last],
        "ground_truth": truth.get("value", truth) if isinstance(truth, dict) else truth,
    }


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tools' descriptions, or None if the value is something else, such as a list of names."""
    given = structured(value)
    tools = [structured(tool) for tool in (given if isinstance(given, list) else [given])]
    described = all(isinstance(tool, dict) and tool.keys() & {"name", "function", "type"} for tool in tools)
    return _without_nulls(tools) if described else None


def _role(turn: dict[str, Any]) -> str:
    if role := turn.get("role"):
        return _ROLES.get(role.lower(), role)  # a model's template may know roles of its own
    speaker = turn["from"].strip().lower()
    if speaker not in (*_ROLES, *_ROLES.values(), "system", "function_call"):
        raise BadRow(
            f'one of its messages is from "{speaker}", and should be from human, gpt, system or tool.'
        )
    return _ROLES.get(speaker, speaker)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    message = {key: item for key, item in turn.items() if item is not None}  # Parquet fills in nulls
    if "role" not in message:
        del message["from"]
    content = message.get("content") if "content" in message else message.pop("value", None)
    role, calls = _role(turn), structured(message.pop("tool_calls", None))
    if role == "function_call":  # LLaMA-Factory's form of a call
        role, calls, content = "assistant", structured(content), ""
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if isinstance(content, list) or _is_part(content):
        content = _joined(content if isinstance(content, list) else [content])
    return {"role": role} | message | {"role": role, "content": "" if calls and content is None else content}


def _call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise BadRow('each of its tool calls must be an object, with a "name" and "arguments".')
    given = {key: item for key, item in call.items() if item is not None}
    if not isinstance(given.get("function"), dict):
        given = {"type": "function", "function": given}
    arguments = structured(given["function"].get("arguments", {}))
    return given | {"function": given["function"] | {"arguments": arguments}}


def _joined(parts: list[Any]) -> str:
    """An image is a marker by now, or a placeholder for one of a column's. No newline is put beside it."""
    text, follows_text = "", False
    for part in parts:
        if is_image_part(part):
            text, follows_text = text + _image(part), False
            continue
        if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS:
            part = part.get("text")
        if not isinstance(part, str):
            kind = f'a part of type "{part.get("type")}"' if isinstance(part, dict) else "a part with no text"
            raise BadRow(f"one of its messages has {kind}. Only text and images can be trained on.")
        runs_together = follows_text and text[-1:].strip() and part[:1].strip()
        text += f"\n{part}" if runs_together else part
        follows_text = follows_text or bool(part)
    return text


def _image(part: dict[str, Any]) -> str:
    image = part.get("image")
    if not (isinstance(image, str) and (image == PLACEHOLDER or MARKER.fullmatch(image))):
        raise BadRow(
            f'one of its messages has a part of type "{part.get("type", "image")}", and {NO_IMAGES}.'
        )
    return image


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool the parameters of all the others, as nulls. A null default is meant."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or key in ("default", "const")}
        return {key: _without_nulls(item) for key, item in kept.items()}
    return value
