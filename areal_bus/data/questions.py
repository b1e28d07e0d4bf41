"""The whole of a row's question: its text or chat, and the other columns that the model must see with it."""

import re
from typing import Any, NamedTuple

from areal_bus.config.schema import DataConfig
from areal_bus.data.backslashes import has_stray_control, restored
from areal_bus.data.choice_columns import Choices, choices_of
from areal_bus.data.columns import lookup, plain_name, quoted, structured
from areal_bus.data.messages import NO_IMAGES, as_messages, as_tools, read_chat
from areal_bus.data.parts import (
    AFTER,
    AMBIGUOUS,
    BEFORE,
    IMAGES,
    MEDIA,
    SYSTEM,
    TOOLS,
    as_text,
    is_blank,
    is_media,
    is_metadata,
    may_belong_in_a_prompt,
    media_items,
)
from areal_bus.data.prompts import Messages, Tools, are_markers, split_prefill
from areal_bus.data.references import BadRow
from areal_bus.data.templated import looks_templated

RESTORED = 'single backslashes had turned LaTeX such as "\\frac" into control characters, and are put back.'
_PLACEHOLDER = re.compile(r"(\\[a-zA-Z]+)?\{(\w+)\}")  # after a LaTeX command, it is that command's argument


class Question(NamedTuple):
    messages: Messages
    is_text: bool  # and not a chat, which is somebody's finished prompt
    tools: Tools | None
    columns: set[str]  # those that reach the model
    remarks: list[str]


def offered_columns(row: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """The row without the columns in `data.not_in_prompt`."""
    kept_out = set(map(plain_name, config.not_in_prompt))
    return (
        {name: value for name, value in row.items() if plain_name(name) not in kept_out} if kept_out else row
    )


def template_columns(row: dict[str, Any], config: DataConfig) -> set[str]:
    named = _PLACEHOLDER.findall(config.prompt_template or "")
    return {name for command, name in named if not command} & row.keys()


def whole_question(
    given: Any, key: str, row: dict[str, Any], choices: Choices | None, config: DataConfig, is_code: bool
) -> Question:
    """`given` is the value of the column `key`. `row` has only the columns that may be added to it."""
    chat = read_chat(given)
    if chat is None and not isinstance(given, str):
        raise BadRow(f'"{key}" must be text, or a list of messages with a "role" and a "content".')
    written = chat or [{"role": "user", "content": given}]
    messages = restored(written)
    in_template = template_columns(row, config)
    question = Question(messages, chat is None, None, {key, *in_template}, [])
    if messages != written:
        question.remarks.append(RESTORED)
    if any(has_stray_control(message["content"]) for message in messages):
        question.remarks.append(
            f'"{key}" holds a backspace or a form feed. Is a backslash not written twice?'
        )
    others = {name: value for name, value in row.items() if name not in question.columns}
    if question.is_text and not (is_code or config.prompt_key):
        _note_a_second_question(question, key, others)
    parts = _parts_to_show(question, key, others, config, is_code, bool(in_template - {key, "prompt"}))
    if choices and in_template >= set(choices.columns):
        choices = None
    if parts or choices:
        _add_parts(question, parts, choices, config)
        _add_system_message(question, parts, config)
        question = _with_tools(question, parts)
    return question


def _note_a_second_question(question: Question, key: str, others: dict[str, Any]) -> None:
    """A "prompt" may be only an instruction, which is the same for every "question"."""
    other_key, other = lookup(others, "question", "problem")
    if isinstance(other, str) and _spaced(other) not in _spaced(question.messages[0]["content"]):
        question.remarks.append(
            f'the prompt is "{key}", which lacks "{other_key}". If the model needs that column, name it in '
            "data.prompt_key or data.prompt_template."
        )


def _parts_to_show(
    question: Question, key: str, others: dict[str, Any], config: DataConfig, is_code: bool, is_composed: bool
) -> dict[str, Any]:
    """`is_composed` says that data.prompt_template builds the prompt from columns of the user's choosing."""
    parts = {}
    for column, value in others.items():
        if not may_belong_in_a_prompt(column):
            continue
        name = plain_name(column)
        is_an_argument = name in AFTER and plain_name(key) == "instruction" and not is_code
        if is_blank(value):
            question.columns.add(column)
        elif is_an_argument or name in TOOLS:
            parts[column] = value
        elif name in map(plain_name, MEDIA):
            _refuse_media(column, value, question, config)
        elif isinstance(value, int | float) or (name in AFTER and (is_code or not isinstance(value, str))):
            continue  # an id, or the input of a test or a puzzle
        elif name in AMBIGUOUS and (is_composed or (name not in AFTER and is_metadata(value))):
            if not _holds(question, as_text(value)):
                question.remarks.append(not_shown(column))
        else:
            parts[column] = value
    return parts


def _refuse_media(column: str, value: Any, question: Question, config: DataConfig) -> None:
    """Images that the run reads are markers by now, which image_places.py puts into the prompt."""
    is_an_image = plain_name(column) in map(plain_name, IMAGES)
    if is_an_image and (are_markers(value) or not media_items(value)):
        question.columns.add(column)
        return
    if is_media(value) and not (is_an_image and config.image_key):
        cause = NO_IMAGES if is_an_image else "only text and images can be trained on, not sound or video"
        raise BadRow(
            f'it has "{column}", and {cause}. If the question does not need that column, list it in '
            "data.not_in_prompt."
        )
    if value:
        question.remarks.append(f'"{column}" is not shown to the model.')


def _add_parts(
    question: Question, parts: dict[str, Any], choices: Choices | None, config: DataConfig
) -> None:
    asked = split_prefill(question.messages)[0]
    if not any(message["content"].strip() for message in asked):
        return  # it is refused as empty
    last = next((message for message in reversed(asked) if message["role"] == "user"), asked[-1])
    before: list[str] = []
    after: list[str] = []
    for name in (*BEFORE, *AFTER):
        key, value = lookup(parts, name)
        if key is None:
            continue
        is_the_prompt_again = name in AFTER and (looks_templated(as_text(value)) or as_messages(value))
        if is_the_prompt_again or _holds(question, as_text(value)):
            question.columns.add(key)
        elif _can_add(question, [key], config):
            (before if name in BEFORE else after).append(as_text(value))
    whole = "\n".join([*before, *(message["content"] for message in asked), *after])
    if (found := choices or choices_of(parts)) and found.are_in(whole):
        question.columns.update(found.columns)
    elif choices and _can_add(question, choices.columns, config):
        after.append(choices.listed())
    elif found and not choices:  # the reference is none of them
        question.remarks.append(not_shown(*found.columns))
    elif not found:
        after += _unparsed_choices(question, parts, config)
    # Some sets repeat the question at the end of its body, or have it again with instructions around it.
    stem = last["content"].strip()
    is_repeated = (before and before[-1].endswith(stem)) or (after and " " in stem and stem in after[0])
    last["content"] = "\n\n".join([*before, *([] if is_repeated else [last["content"]]), *after])


def _unparsed_choices(question: Question, parts: dict[str, Any], config: DataConfig) -> list[str]:
    """Text such as "red or green" is shown. Anything else may be settings, or an API's reply."""
    key, value = lookup(parts, "choices", "options")
    if key is None or _holds(question, as_text(value)):
        return []
    if not isinstance(structured(value), str) or is_metadata(value):
        question.remarks.append(not_shown(key))
        return []
    return [as_text(value)] if _can_add(question, [key], config) else []


def _add_system_message(question: Question, parts: dict[str, Any], config: DataConfig) -> None:
    key, value = lookup(parts, *SYSTEM)
    if key is None:
        return
    if config.system_prompt or _holds(question, as_text(value)):
        question.columns.add(key)
    elif question.messages[0]["role"] == "system":
        question.remarks.append(f'"{key}" is not used, because the chat has a system message of its own.')
    elif _can_add(question, [key]):
        question.messages.insert(0, {"role": "system", "content": as_text(value)})


def _with_tools(question: Question, parts: dict[str, Any]) -> Question:
    key, value = lookup(parts, *TOOLS)
    if not key:
        return question
    tools = as_tools(value) if structured(value) else []
    if tools is None:
        question.remarks.append(
            f'"{key}" is not shown to the model, because it holds no descriptions of tools.'
        )
        return question
    question.columns.add(key)
    if tools:
        question.remarks.append(f'"{key}" goes to the chat template.')
    return question._replace(tools=tools or None)


def _can_add(question: Question, columns: list[str], config: DataConfig | None = None) -> bool:
    """Also notes whether they reach the model. `config` is for those that join the user's message."""
    if config and config.prompt_template and "{prompt}" not in config.prompt_template:
        question.remarks.append(not_shown(*columns))
        return False
    if len(question.messages) == 1 and looks_templated(question.messages[0]["content"]):
        question.remarks.append(
            f"the prompt lacks {quoted(columns)}, and has a chat template already, so nothing can be added. "
            "Name a plain column in data.prompt_key, or list that one in data.not_in_prompt."
        )
        return False
    question.columns.update(columns)
    question.remarks.append(
        f"the prompt includes {quoted(columns)}, unless you list it in data.not_in_prompt."
    )
    return True


def not_shown(*columns: str) -> str:
    return f"the prompt lacks {quoted(columns)}. If the model needs that, name it in data.prompt_template."


def _holds(question: Question, part: str) -> bool:
    """Whether the part is in the question, however it is spaced. A word or two may be there by chance."""
    whole = "\n".join(message["content"] for message in question.messages)
    if len(part.split()) < 3 and len(part) < 20:
        return part.strip() in map(str.strip, whole.splitlines())
    return _spaced(part) in _spaced(whole)


def _spaced(text: str) -> str:
    return " ".join(text.lower().split())
