"""From a row's messages to the prompt of a task, by the settings for prompts."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from areal_bus.config.schema import DataConfig
from areal_bus.data.columns import quoted
from areal_bus.data.references import BadRow
from areal_bus.data.templated import looks_templated
from areal_bus.images import MARKER

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]]
Span = tuple[int, int, int]  # a message's index, and a start and an end within its content
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_SURROGATE = re.compile("[\ud800-\udfff]")
BETWEEN_MESSAGES = "\n\n"  # where no chat template is applied
TOOLS_HEADING = "You can call these tools:"
TOOL_TEMPLATE = (
    "{prompt}\n\nYou can run Python. To do so, end your message with a ```python code block, and you will be "
    "shown its output. When you know the answer, put it in \\boxed{}."
)


class Prompt(NamedTuple):
    content: str | Messages  # messages go through the model's chat template, and text does not
    tools: Tools | None = None  # for the chat template. Text names them already.
    from_settings: Sequence[Span] = ()  # where control tokens are real. Text counts as message 0.
    prefill: str = ""  # the end of a text. Of messages, the prefill is a last one that is the assistant's.
    replies: Sequence[dict[str, Any]] = ()  # in supervised training, the messages that follow the prompt

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content

    def as_json(self) -> str:
        """The content alone, unless there is more to say."""
        others = {name: value for name, value in self._asdict().items() if value and name != "content"}
        return json.dumps({"content": self.content, **others} if others else self.content)

    @classmethod
    def from_json(cls, text: str) -> "Prompt":
        value = json.loads(text)
        return cls(**value) if isinstance(value, dict) else cls(value)


def build_prompt(
    messages: Messages,
    key: str,
    row: dict[str, Any],
    config: DataConfig,
    instructed: str | None = None,
    tools: Tools | None = None,
) -> Prompt:
    """`messages` come from the column `key`. `instructed` is a code question with our instructions added."""
    messages, prefill = split_prefill(messages)
    _require_usable(messages, prefill, tools, key, config)
    prefill_text = prefill[0]["content"] if prefill else ""
    if len(messages) == 1 and looks_templated(text := messages[0]["content"]):
        _require_nothing_to_add(text, tools, key, config)
        return Prompt(text + prefill_text, tools or None, prefill=prefill_text)
    question = instructed if instructed and not config.prompt_template else messages[-1]["content"]
    messages = [*messages[:-1], messages[-1] | {"content": question}]
    if tools and not config.chat_template:
        messages = with_tools_listed(messages, tools)
    spans: list[Span] = []
    if config.system_prompt:
        others = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": config.system_prompt}, *others]
        spans.append((0, 0, len(config.system_prompt)))
    if config.prompt_template:
        question, unfilled = _filled(config.prompt_template, messages[-1]["content"], row)
        messages[-1] = messages[-1] | {"content": question}
        spans += [(len(messages) - 1, start, end) for start, end in unfilled]
    if not config.chat_template:
        return _as_text(messages + prefill, spans)._replace(tools=tools or None, prefill=prefill_text)
    return Prompt(messages + prefill, tools or None, spans)


def are_markers(value: Any) -> bool:
    """Whether this is a column whose images have been taken out."""
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, str) and MARKER.fullmatch(item) for item in items)


def split_prefill(messages: Messages) -> tuple[Messages, Messages]:
    """The messages before a last one of the assistant's, and a list of that one if it is there."""
    return (messages[:-1], messages[-1:]) if messages[-1]["role"] == "assistant" else (messages, [])


def with_tools_listed(messages: Messages, tools: Tools) -> Messages:
    """For when no template presents the tools: they are listed before the user's first words."""
    index = first_question(messages)
    content = f"{listing(tools)}\n{messages[index]['content']}"
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def listing(tools: Tools) -> str:
    return "\n".join([TOOLS_HEADING, *(json.dumps(tool, ensure_ascii=False) for tool in tools), ""])


def first_question(messages: Messages) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)


def tool_name(tool: dict[str, Any]) -> str:
    """Of a tool or a call of one, which may or may not be wrapped in {"function": ...}."""
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name", ""))


def plain_content(message: dict[str, Any]) -> str:
    """For when no template presents a message's tool calls: they follow its content, as JSON."""
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [message["content"], *calls]))


def _require_usable(
    messages: Messages, prefill: Messages, tools: Tools | None, key: str, config: DataConfig
) -> None:
    if prefill and not config.prefill:
        raise BadRow(
            f'"{key}" ends with the assistant\'s message, which would give the answer away. Remove it, or '
            "set data.prefill=true if it is the start of a turn that the model should continue."
        )
    if prefill and prefill[0].get("tool_calls"):
        raise BadRow(f'"{key}" ends with a tool call, which data.prefill cannot continue. Add its result.')
    if not any(message["content"].strip() for message in messages):
        raise BadRow(f'"{key}" has no question before its prefill.' if prefill else f'"{key}" is empty.')
    texts = [plain_content(message) for message in messages + prefill]
    text = "".join(texts) + (json.dumps(tools, ensure_ascii=False) if tools else "")
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRow(f'"{key}" holds half of a surrogate pair, which is not a character.')


def _require_nothing_to_add(templated: str, tools: Tools | None, key: str, config: DataConfig) -> None:
    if config.system_prompt or config.prompt_template:
        raise BadRow(
            f'"{key}" has a chat template already, so data.system_prompt and data.prompt_template cannot '
            "apply. Unset them, or name a plain column in data.prompt_key."
        )
    if not all(tool_name(tool) in templated for tool in tools or ()):
        raise BadRow(
            f'"{key}" has a chat template already, so the row\'s "tools" cannot be added to it. Remove that '
            "column, or name a plain column in data.prompt_key."
        )


def _as_text(messages: Messages, spans: list[Span]) -> Prompt:
    texts = [plain_content(message) for message in messages]
    moved = []
    for index, start, end in spans:
        offset = sum(len(text) + len(BETWEEN_MESSAGES) for text in texts[:index])
        moved.append((0, offset + start, offset + end))
    return Prompt(BETWEEN_MESSAGES.join(texts), from_settings=moved)


def _filled(template: str, prompt: str, row: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
    """Fill in {prompt} and columns. Other braces stay, so that a template can ask for \\boxed{}.

    Returns the text, and the start and end of each part of it that is the template's own.
    """
    values = row | {"prompt": prompt}
    if values.keys().isdisjoint(_PLACEHOLDER.findall(template)):
        raise BadRow(f"data.prompt_template names neither {{prompt}} nor a column ({quoted(row)}).")
    text, own, copied = "", [], 0
    for found in _PLACEHOLDER.finditer(template):
        follows_a_command = re.search(r"\\[a-zA-Z]+$", template[: found.start()])  # as in \boxed{answer}
        if found[1] not in values or follows_a_command:
            continue
        own.append((len(text), len(text) + found.start() - copied))
        value = values[found[1]]
        value = "".join(value) if are_markers(value) else value
        text += template[copied : found.start()] + (value if isinstance(value, str) else json.dumps(value))
        copied = found.end()
    own.append((len(text), len(text) + len(template) - copied))
    return text + template[copied:], own
