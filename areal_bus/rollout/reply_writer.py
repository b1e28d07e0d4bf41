"""From an assistant's message to what the model would write to make it: the reverse of reply_parser.py."""

from functools import cached_property

from jinja2 import TemplateError

from areal_bus.data.prompts import Tools, tool_name
from areal_bus.rollout.calls import Message
from areal_bus.rollout.control_tokens import ControlTokens
from areal_bus.rollout.plain_format import with_calls_written
from areal_bus.rollout.reply_formats import REASONING
from areal_bus.rollout.template import ASKED, Template, without_outer_tags
from areal_bus.rollout.tool_format import ToolFormat

_THINK = next(reasoning for reasoning in REASONING if reasoning.opening == "<think>")


class ReplyWriter:
    """A template writes a finished turn for the history, which is often not how its prompt begins that turn.

    DeepSeek-R1's prompt ends with "<think>", and its finished turn has no reasoning at all. So the template
    gives the text and the calls, and the reasoning is fitted to the prompt where the two disagree.
    """

    def __init__(
        self, controls: ControlTokens, template: Template | None, response_template: Message | None
    ) -> None:
        self._controls, self._template, self._response_template = controls, template, response_template

    @cached_property
    def _format(self) -> ToolFormat:
        return ToolFormat(self._template, self._response_template)

    def write(self, message: Message, prompt: str, tools: Tools, ends: list[str]) -> tuple[str, str]:
        """The escaped text that follows `prompt`, and the one of `ends` that ends it. Raises TemplateError.

        The first of `ends` serves where the template writes none.
        """
        message = self._escaped(message, ends)
        text = self._turn(message, prompt, self._controls.escape_data(tools))
        text, end = self._cut(text, ends)
        names = [tool_name(call) for call in message.get("tool_calls", ())]
        if any(text.count(name) < names.count(name) for name in names):
            raise TemplateError("it would leave out a tool call. Give each call a turn of its own")
        for what, key in (("text", "content"), ("reasoning", "reasoning_content")):
            if "".join(message.get(key, "").split()) not in "".join(text.split()):
                beside = " beside a tool call" if names else ""
                raise TemplateError(f"it would leave out some of the assistant's {what}{beside}")
        return text, end

    def continued(self, message: Message, ends: list[str]) -> tuple[str, str]:
        """As `write`, for text that goes on from a prefill."""
        ending = self._template.after_last_reply if self._template else ""
        return self._cut(self._escaped(message, ends)["content"] + ending, ends)

    def _escaped(self, message: Message, ends: list[str]) -> Message:
        """Some data sets end a response with the stop token, which the model must not learn to spell."""
        content = message["content"]
        while end := next(filter(content.rstrip().endswith, ends), None):
            content = content.rstrip().removesuffix(end)
        escaped: Message = self._controls.escape_data(message | {"content": ""})
        return escaped | {"content": self._controls.escape(content, "assistant")}

    def _cut(self, text: str, ends: list[str]) -> tuple[str, str]:
        found = next((found for found in self._controls.pattern.finditer(text) if found[0] in ends), None)
        return (text[: found.start()], found[0]) if found else (text, ends[0])

    def _turn(self, message: Message, prompt: str, tools: Tools) -> str:
        """It moves reasoning that stands in the message's text to the message's field for that."""
        reasoning, template = self._format.parser.reasoning, self._template
        if reasoning and not reasoning.headers and not message.get("reasoning_content"):
            thought, closing, content = message["content"].partition(reasoning.closing)
            if closing:
                thought = thought.strip().removeprefix(reasoning.opening).strip("\n")
                message.update(reasoning_content=thought, content=content.lstrip("\n"))
        thought = message.get("reasoning_content", "")
        if self._format.is_plain:
            message = {"role": "assistant", "content": with_calls_written(message)}
            message, tools = message | ({"reasoning_content": thought} if thought else {}), []
        if not template:
            return _THINK.written(thought, message["content"]) if thought else str(message["content"])
        options = {"tools": tools} if tools else {}
        opened = template.from_question([ASKED], **options)
        is_open = self._format.parser.in_reasoning(prompt)
        if thought and not is_open and without_outer_tags(opened) != opened and prompt.endswith(opened):
            raise TemplateError(
                "it turns reasoning off, but the reply has some. Turn it on in data.chat_template_args"
            )
        finished = template.finished(self._format.with_reasoning(message), **options)
        reasoning = reasoning or _THINK
        begins_alike = finished.startswith(opened) and is_open == self._format.parser.in_reasoning(opened)
        text = finished.removeprefix(opened)
        if begins_alike and thought.strip() in text and (reasoning.closing in text or not is_open):
            return text
        finished = template.finished(message | {"reasoning_content": ""} if thought else message, **options)
        text = _after_opening(finished, opened, message)
        if not is_open:
            return reasoning.written(thought, text) if thought else text
        if not thought and reasoning.closing in finished:  # with the template's own spacing
            return finished[finished.index(reasoning.closing) :]
        return f"{thought}\n{reasoning.closing}{reasoning.before_text}{text}"


def _after_opening(finished: str, opened: str, message: Message) -> str:
    """Of a turn with no reasoning, what follows the speaker's name and any empty block."""
    name = without_outer_tags(opened)
    for opening in (name, name.rstrip()):
        if finished.startswith(opening):
            return without_outer_tags(finished.removeprefix(opening), at_start=True)
    return str(message["content"])  # the template writes a finished reply in another way altogether
