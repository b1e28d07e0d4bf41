"""From a task's prompt to its ids: with the chat template applied once at most, and one start token."""

import re
from typing import Any

from jinja2 import TemplateError

from areal_bus.data.prompts import (
    BETWEEN_MESSAGES,
    Messages,
    Prompt,
    Tools,
    plain_content,
    split_prefill,
    tool_name,
    with_tools_listed,
)
from areal_bus.data.templated import BLANK, MARKER, closes, is_whole_chat, looks_templated
from areal_bus.rollout.control_tokens import ControlTokens, unescaped
from areal_bus.rollout.template import Template

_BEGINS_A_DOCUMENT = re.compile(r"<\|endoftext\|>\w")  # it serves as a start token where there is no other


class PromptEncoder:
    def __init__(
        self, tokenizer: Any, controls: ControlTokens, template: Template | None, apply: bool
    ) -> None:
        """`apply` says whether the template is to be applied. It also serves to recognise prompts."""
        self._controls, self._template, self._applied = controls, template, template if apply else None
        self._first_ids, self._last_ids = _added_around_text(tokenizer)
        self._start = "".join(tokenizer.convert_ids_to_tokens(self._first_ids))
        if not self._start and (bos := tokenizer.bos_token):
            opens_every_turn = template and bos in template.between_turns and not closes(bos)  # as in SmolLM2
            self._start = "" if opens_every_turn else bos
        spellings = "|".join(map(re.escape, [self._start, controls.escape(self._start, "user")]))
        self._leading_starts = re.compile(f"(?:{BLANK}(?:{spellings}))+")

    def encode(self, prompt: Prompt) -> tuple[str, list[int], str]:
        """The text, its ids, and the prefill with which it ends."""
        messages, prefill = split_prefill(self._escaped(prompt))
        given = prefill[0]["content"] if prefill else ""
        tools = self._controls.escape_data(prompt.tools)
        only = messages[0]["content"] if len(messages) == 1 else ""
        templated = self.templated(prompt, only)
        is_text = isinstance(prompt.content, str) and not self._begins_with_a_lone_marker(unescaped(only))
        if templated or is_text:
            if templated:
                require_named(prompt.tools, templated)
            text, ids = self.with_one_start((templated or only) + given)
        elif self._applied:
            text = self._applied.prompt(messages, prefill, tools)
            ids = self._controls.encode(text)  # the template has added any start token
        else:
            messages = with_tools_listed(messages, tools) if tools else messages
            text, ids = self.with_one_start(BETWEEN_MESSAGES.join(map(plain_content, messages + prefill)))
        return unescaped(text), ids, unescaped(given)

    def templated(self, prompt: Prompt, only: str) -> str | None:
        """If the prompt's only message, given escaped, has a template already: that, with its tokens real."""
        if not prompt.from_settings and self._came_templated(unescaped(only)):
            return unescaped(only)
        return only if self._applied and self._applied.wraps(only) else None

    def _escaped(self, prompt: Prompt) -> Messages:
        messages = prompt.content
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages.removesuffix(prompt.prefill)}]
            messages += [{"role": "assistant", "content": prompt.prefill}] if prompt.prefill else []
        escaped = []
        for index, message in enumerate(messages):
            real = [(start, end) for within, start, end in prompt.from_settings if within == index]
            content = self._controls.escape(message["content"], message["role"], real)
            escaped.append(self._controls.escape_data(message | {"content": ""}) | {"content": content})
        return escaped

    def _came_templated(self, text: str) -> bool:
        if is_whole_chat(text, self._controls.pattern) or (self._template and self._template.wraps(text)):
            return True
        if looks_templated(text):
            return not self._begins_with_a_lone_marker(text)
        rest = self._without_start(text)
        if not self._applied and (rest != text or _BEGINS_A_DOCUMENT.match(text)):
            return True  # a format of the user's own, for a base model
        if not self._template or (self._applied and rest == text):
            return False
        # DeepSeek's chats may begin with text. They count after a start token, or with the template off.
        ending, markers = self._template.after_question.strip(), self._controls.markers(rest)
        return bool(markers and ending and not closes(markers[0]) and text.rstrip().endswith(ending))

    def _begins_with_a_lone_marker(self, text: str) -> bool:
        """Then it is a question about that token, since the template never writes just one."""
        first = self._controls.pattern.match(text.lstrip())
        if not self._applied or not first or first[0] == self._start:
            return False
        return len(self._controls.pattern.findall(text)) == 1 and len(MARKER.findall(text)) <= 1

    def _without_start(self, text: str) -> str:
        found = self._start and self._leading_starts.match(text)
        return text[found.end() :] if found else text

    def with_one_start(self, escaped: str) -> tuple[str, list[int]]:
        """Text that brings its own start token gets no other, and loses any blank space before it."""
        if (rest := self._without_start(escaped)) != escaped:
            return self._start + rest, self._controls.encode(self._start + rest)
        return escaped, self._first_ids + self._controls.encode(escaped) + self._last_ids


def require_named(tools: Tools | None, templated: str) -> None:
    if not all(tool_name(tool) in unescaped(templated) for tool in tools or ()):
        raise TemplateError('the prompt has a chat template already, so "tools" cannot be added')


def _added_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after any text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    first = is_added.index(0) if 0 in is_added else len(ids)
    return ids[:first], ids[first + is_added.count(0) :]
