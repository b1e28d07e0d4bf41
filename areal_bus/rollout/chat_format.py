"""Between a whole chat with tools and the model's text."""

import json
import re
from typing import Any, NamedTuple

from areal_bus.data.prompts import BETWEEN_MESSAGES, Messages, Tools, plain_content, split_prefill
from areal_bus.rollout.calls import ChatRequest, Message
from areal_bus.rollout.control_tokens import ControlTokens
from areal_bus.rollout.prompt_encoder import PromptEncoder
from areal_bus.rollout.template import Template


class Rendered(NamedTuple):
    escaped: str  # see control_tokens.py
    begun: str = ""  # its end, if that lies within the model's turn: a prefill, or the start of a tool call


class ChatFormat:
    def __init__(
        self, tokenizer: Any, controls: ControlTokens, prompts: PromptEncoder, template: Template | None
    ) -> None:
        self._tokenizer, self._controls, self._prompts, self._template = (
            tokenizer,
            controls,
            prompts,
            template,
        )

    def render(self, messages: Messages, request: ChatRequest) -> Rendered:
        """`request` gives the tools and the choice among them. Raises TemplateError."""
        controls = self._controls
        messages, prefill = split_prefill(
            [
                controls.escape_data(message)
                | {"content": controls.escape(message["content"], message["role"])}
                for message in messages
            ]
        )
        begun = prefill[0]["content"] if prefill else ""
        if not self._template:
            return Rendered(BETWEEN_MESSAGES.join(map(plain_content, messages + prefill)), begun)
        return Rendered(self._template.prompt(messages, prefill, controls.escape_data(request.tools)), begun)

    def encode_prompt(self, escaped: str) -> list[int]:
        return self._controls.encode(escaped) if self._template else self._prompts._with_one_start(escaped)[1]

    def encode_rest(self, escaped: str) -> list[int]:
        """Text that follows other tokens."""
        return self._controls.encode(escaped)

    def parse(self, prompt: Rendered, text: str, end: str, tools: Tools) -> Message:
        """The whole message, with what the prompt began. Its calls have no ids yet, and a broken one is text.

        `end` is the stop token that follows `text`, if the model wrote one. With no `tools` there is no call.
        """
        text, pattern = prompt.begun + text, re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
        try:
            calls = [{"type": "function", "function": json.loads(call)} for call in pattern.findall(text)]
        except ValueError:
            calls = []
        if calls and tools:
            return {"role": "assistant", "content": pattern.sub("", text).strip(), "tool_calls": calls}
        return {"role": "assistant", "content": text}
