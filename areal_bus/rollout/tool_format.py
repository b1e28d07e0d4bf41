"""How one model is shown tools, calls and reasoning, found by rendering a call and parsing it back."""

import os
import re
from contextlib import suppress
from functools import cached_property
from itertools import chain, groupby, zip_longest
from typing import Any

from areal_bus.data.prompts import BETWEEN_MESSAGES, Messages, Tools
from areal_bus.rollout.calls import Message
from areal_bus.rollout.plain_format import in_plain_format, with_calls_written, with_instructions
from areal_bus.rollout.reply_formats import CALLS, HERMES, REASONING, Reasoning
from areal_bus.rollout.reply_parser import REASONING_KEYS, ReplyParser
from areal_bus.rollout.template import ASKED, CALL_ID, Template, say_once

_NAME, _MARK = "TOOL_NAME", "mark_of_a_probe"
_ARGUMENTS = {"text": "a b", "numbers": [1, 2]}
_PROPERTIES = {
    "text": {"type": "string", "description": "Text."},
    "numbers": {"type": "array", "items": {"type": "integer"}, "description": "Numbers."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}
]
_RESULT = {"role": "tool", "content": "", "tool_call_id": CALL_ID, "name": _NAME}


class ToolFormat:
    def __init__(
        self, template: Template | None, own_response_template: dict[str, Any] | None = None
    ) -> None:
        self._template = template
        known = [
            one for one in REASONING if template and (one.opening in template.text or _closes(one, template))
        ]
        self._reasoning = known[0] if known else None
        calls = next((one for one in CALLS if self._reads_back(ReplyParser(self._reasoning, one))), None)
        self.parser = ReplyParser(self._reasoning, calls or HERMES)
        self.is_plain = calls is None
        self._reasoning_keys = [key for key in REASONING_KEYS if self._shows({key: _MARK})]
        # Ours come first: the usual ones trim code in arguments, and take cubic time over blank lines.
        if own_response_template and (not calls or (self._reasoning_keys and not self._reasoning)):
            with suppress(ValueError):  # it is of a version that this transformers does not know
                if self._reads_back(own := ReplyParser(self._reasoning, None, own_response_template)):
                    self.parser, self.is_plain = own, False
        self.stop_token = calls.stop_token if calls else ""
        self._call_text = self._written(_calling({"argument": "value"}))
        common = os.path.commonprefix([self._call_text, self._written(_calling({}))])  # noqa: RUF071
        whole_tokens = re.sub(r"(?<=[ \n:>\]])\{$|<[^>]*$", "", common)
        self._named_opening = whole_tokens.rstrip(" ")
        self.takes_any_call_id = self.is_plain or bool(self._finished(_calling({}, call_id="call_1")))
        self._one_call_a_turn = not self.is_plain and _MARK not in self._finished(_calling({}, _MARK))
        both = {"content": "a"} | dict.fromkeys(self._reasoning_keys, "b")
        self._text_or_reasoning = not self.is_plain and not self._finished(_calling({}) | both)

    def prompt(self, messages: Messages, prefill: Messages, tools: Tools | None) -> str:
        """All are escaped. Raises TemplateError."""
        if self.is_plain:
            if tools:
                say_once(
                    "the model has no chat template whose tool calls can be read, so tools get a plain format"
                )
            messages, tools = in_plain_format(messages, tools), None
        if not self._template:
            return BETWEEN_MESSAGES.join(message["content"] for message in messages + prefill)
        messages = _call_by_call(messages) if self._one_call_a_turn else messages
        return self._template.prompt(messages, prefill, tools, self._with_instructions)

    def with_reasoning(self, message: Message) -> Message:
        """With its reasoning where the template looks for it. The template decides whether to keep it."""
        if not (thought := message.get("reasoning_content")):
            return message
        if self._text_or_reasoning and message.get("tool_calls") and message["content"]:  # gpt-oss
            thought, message = thought + BETWEEN_MESSAGES + message["content"], message | {"content": ""}
        if self._reasoning and not self._reasoning_keys:
            return message | {"content": self._reasoning.written(thought, message["content"])}
        return message | dict.fromkeys(self._reasoning_keys, thought)

    def begun(self, prefill: Message) -> str:
        """No template sees a prefill, so its reasoning is written out. With no text, that stays open."""
        thought, content = prefill.get("reasoning_content"), str(prefill["content"])
        if not (thought and self._reasoning):
            return content
        return (
            self._reasoning.written(thought, content) if content else f"{self._reasoning.opening}\n{thought}"
        )

    def opening(self, prompt: str, name: str | None) -> str:
        """What begins a call after this prompt: of the named tool, or else of any."""
        text = self._named_opening.replace(_NAME, name) if name else self._call_text.partition(_NAME)[0]
        if not (self._template and self._reasoning):
            return text
        is_open = self.parser.in_reasoning(prompt)
        if is_open == self.parser.in_reasoning(self._template.after_question):
            return text
        return self._reasoning.closing * is_open + self._after_reasoning(text)

    def _with_instructions(self, messages: Messages, tools: Tools) -> Messages:
        return with_instructions(messages, tools, self._example)

    @cached_property
    def _example(self) -> str:
        """A call as the template writes it, without the end of the turn."""
        assert self._template
        text = self._template.without_opening(self._finished(_calling({"argument": "value"})))
        text = self._after_reasoning(text).rstrip().removesuffix(self._template.after_last_reply.strip())
        return text.removesuffix(self.stop_token)

    def _after_reasoning(self, text: str) -> str:
        before, closing, after = (
            text.partition(self._reasoning.closing) if self._reasoning else (text, "", "")
        )
        return (after if closing and _NAME not in before else text).lstrip("\n")

    def _written(self, message: Message) -> str:
        """What the model writes after a question to make this call, as later prompts hold it."""
        template, text = self._template, with_calls_written(message)
        if not template:
            return text
        if not self.is_plain:
            answered = template.from_question([ASKED, message, _RESULT | {"content": _MARK}], tools=_TOOLS)
            turn = answered.partition(_MARK)[0]
            text = template.without_opening(turn)
            if turn.startswith(template.after_question):
                return text
        if self._reasoning and self.parser.in_reasoning(template.after_question):
            return f"\n{self._reasoning.closing}\n\n{self._after_reasoning(text)}"
        return text

    def _finished(self, message: Message) -> str:
        """From the question on. Empty if the template refuses it."""
        if not self._template:
            return ""
        return self._template.from_question([ASKED, message], tools=_TOOLS, add_generation_prompt=False)

    def _reads_back(self, parser: ReplyParser) -> bool:
        if not self._template:
            return False
        message, end = _calling(_ARGUMENTS), self._template.after_last_reply.strip()
        turn = self._finished(message).rstrip()
        text = self._template.without_opening(turn)
        prompt = self._template.before_question + turn.removesuffix(text)
        parsed = parser.parse(
            prompt, text.removesuffix(end), end if text.endswith(end) and end else " ", _TOOLS
        )
        return [call["function"] for call in parsed.get("tool_calls", ())] == [
            message["tool_calls"][0]["function"]
        ]

    def _shows(self, fields: dict[str, str]) -> bool:
        replies = [{"role": "assistant", "content": "a"}, _calling({})]
        return any(_MARK in self._finished(reply | fields) for reply in replies)


def _closes(reasoning: Reasoning, template: Template) -> bool:
    """Some templates only ever take reasoning away."""
    return not reasoning.headers and reasoning.closing in template.text


def _calling(arguments: dict[str, Any], *other_names: str, call_id: str = CALL_ID) -> Message:
    functions = [{"name": name, "arguments": arguments} for name in (_NAME, *other_names)]
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _call_by_call(messages: Messages) -> Messages:
    """For a template that has room for one call in a turn: each is followed by its result."""
    split: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        results = list(run)
        if not (are_results and split and len(split[-1].get("tool_calls") or ()) > 1):
            split += results
            continue
        turn, answered = split.pop(), [result.get("tool_call_id") for result in results]
        calls = sorted(turn["tool_calls"], key=lambda call: [*answered, call.get("id")].index(call.get("id")))
        turns = [turn | {"tool_calls": calls[:1]}]
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        split += filter(None, chain.from_iterable(zip_longest(turns, results)))
    return split
