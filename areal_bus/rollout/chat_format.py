"""Between a whole chat with tools and the model's text."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from areal_bus.data.prompts import BETWEEN_MESSAGES, Messages, Prompt, Tools, split_prefill, tool_name
from areal_bus.rollout.calls import ChatRequest, Message
from areal_bus.rollout.control_tokens import ControlTokens, unescaped
from areal_bus.rollout.prompt_encoder import PromptEncoder, require_named
from areal_bus.rollout.template import ASKED, Template, say_once
from areal_bus.rollout.tool_format import ToolFormat


class Rendered(NamedTuple):
    escaped: str  # see control_tokens.py
    begun: str = ""  # its end, if that lies within the model's turn: a prefill, or the start of a tool call
    came_templated: bool = False  # it begins with a task's own text, which may lack the start token


class ChatFormat:
    def __init__(
        self,
        controls: ControlTokens,
        prompts: PromptEncoder,
        template: Template | None,
        response_template: dict[str, Any] | None,
    ) -> None:
        self._controls, self._prompts, self._template = controls, prompts, template
        self.has_control_token_across = controls.lies_across
        self._response_template, self.has_template = response_template, template is not None

    @cached_property
    def _tools(self) -> ToolFormat:
        """Found at the first chat, since most runs have none."""
        return ToolFormat(self._template, self._response_template)

    @property
    def is_plain(self) -> bool:
        return self._tools.is_plain

    @property
    def takes_any_call_id(self) -> bool:
        return self._tools.takes_any_call_id

    @property
    def call_stop_ids(self) -> frozenset[int]:
        """What ends a turn with calls, where another token ends the rest. Not every model lists it."""
        token = self._tools.stop_token
        return frozenset([self._controls.ids[token]] if token in self._controls.ids else ())

    def render(self, messages: Messages, request: ChatRequest, task: Prompt | None = None) -> Rendered:
        """`request` gives the tools and the choice among them. Raises TemplateError.

        Messages that are the task's own are rendered as they are in its prompt.
        """
        own = [(message["role"], message["content"]) for message in task.messages] if task else []
        is_one_question = task is not None and len(split_prefill(task.messages)[0]) == 1
        is_the_tasks = is_one_question and (messages[0]["role"], messages[0]["content"]) == own[0]
        messages, prefill = request.split_prefill([self._escaped(message, own, task) for message in messages])
        if not messages:
            raise TemplateError("there is no message for the model to reply to")
        if prefill and prefill[0].get("tool_calls"):
            raise TemplateError("the last message is a tool call, which must be followed by its result")
        prefill = [{"role": "assistant", "content": self._tools.begun(message)} for message in prefill]
        begun = prefill[0]["content"] if prefill else ""
        templated = task and is_the_tasks and self._prompts.templated(task, messages[0]["content"])
        if templated:
            require_named(request.tools, templated)
            text = self._after_templated(templated, messages[1:], prefill)
        else:
            text = self._prompt(messages, prefill, self._controls.escape_data(request.tools))
        if request.tool_choice != "required" or not request.tools:
            return Rendered(text, begun, bool(templated))
        name = request.required_tool or (tool_name(request.tools[0]) if len(request.tools) == 1 else None)
        opening = self._tools.opening(text, self._controls.escape_data(name))
        return Rendered(text + opening, begun + opening, bool(templated))

    def encode_prompt(self, prompt: Rendered) -> list[int]:
        if self._template and not prompt.came_templated:
            return self._controls.encode(prompt.escaped)  # the template has added any start token
        return self._prompts.with_one_start(prompt.escaped)[1]

    def encode_rest(self, escaped: str) -> list[int]:
        """Text that follows other tokens."""
        return self._controls.encode_rest(escaped)

    def decode(self, ids: list[int]) -> str:
        """Ids that follow other tokens."""
        return self._controls.decode_rest(ids)

    def parse(self, prompt: Rendered, text: str, end: str, tools: Tools) -> Message:
        """The whole message, with what the prompt began. Its calls have no ids yet, and a broken one is text.

        `end` is the stop token that follows `text`, if the model wrote one. With no `tools` there is no call.
        """
        before = prompt.escaped.removesuffix(prompt.begun)
        return self._tools.parser.parse(before, unescaped(prompt.begun) + text, end, tools)

    def _escaped(self, message: Message, own: list[tuple[str, str]], task: Prompt | None) -> Message:
        real: Sequence[Sequence[int]] = ()
        if task and (said := (message["role"], message["content"])) in own:
            real = [span[1:] for span in task.from_settings if span[0] == own.index(said)]
        content = self._controls.escape(message["content"], message["role"], real)
        return dict(self._controls.escape_data(message | {"content": ""})) | {"content": content}

    def _prompt(self, messages: Messages, prefill: Messages, tools: Tools | None) -> str:
        messages = list(map(self._tools.with_reasoning, messages))
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        if self._template and system[1:] and self._template.leaves_out([*system, ASKED]):
            messages = _alternating(system, "system") + messages[len(system) :]
        try:
            return self._tools.prompt(messages, prefill, tools)
        except TemplateError:
            for system_role in ("system", "user"):
                with suppress(TemplateError):
                    text = self._tools.prompt(_alternating(messages, system_role), prefill, tools)
                    say_once("the chat template refuses an order of roles, so messages in a row are joined")
                    return text
            raise

    def _after_templated(self, templated: str, later: Messages, prefill: Messages) -> str:
        if not later:
            return templated + "".join(message["content"] for message in prefill)
        rendered = self._prompt([ASKED, *later], prefill, None)
        if self._template:
            return self._template.after_templated(templated, rendered)
        return templated + rendered.removeprefix(ASKED["content"] + BETWEEN_MESSAGES)


def _alternating(messages: Messages, system_role: str) -> Messages:
    """For templates that take one system message at most, then the user's, and then turn about."""
    joined: Messages = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            is_leading = all(earlier["role"] == "system" for earlier in joined)
            message = message | {"role": system_role if is_leading else "user"}
        if message["role"] == "assistant" and all(earlier["role"] == "system" for earlier in joined):
            joined.append({"role": "user", "content": ""})
        if joined and joined[-1]["role"] == message["role"] != "tool" and not joined[-1].get("tool_calls"):
            earlier = joined.pop()
            message = (
                earlier | message | {"content": earlier["content"] + BETWEEN_MESSAGES + message["content"]}
            )
        joined.append(message)
    return joined
