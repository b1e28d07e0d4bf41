"""A model's chat template, and what it is found to do by rendering marks in place of text."""

import copy
import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import structlog
from jinja2 import TemplateError

from areal_bus.data.prompts import (
    BETWEEN_MESSAGES,
    Messages,
    Tools,
    plain_content,
    tool_name,
    with_tools_listed,
)
from areal_bus.rewards.reasoning import opens_reasoning
from areal_bus.rollout.chat_images import ChatImages, ShownImage

log = structlog.get_logger()
Shape = tuple[tuple[str, int], ...]  # each message's role, and its number of tool calls
_QUESTION, _REPLY = "\N{OBJECT REPLACEMENT CHARACTER}q", "\N{OBJECT REPLACEMENT CHARACTER}r"
CALL_ID = "call00000"  # Mistral's templates want nine characters
ASKED = {"role": "user", "content": _QUESTION}
_REPLIED = {"role": "assistant", "content": _REPLY}
_TAG = r"(?:[<\[]/?(?:\w+:)?think(?:ing)?[>\]]|<\|channel>thought|<channel\|>)"
_REASONING_TAG = re.compile(_TAG, re.IGNORECASE)
_FINAL_TAGS = re.compile(rf"(?:{_TAG}\s*)+$", re.IGNORECASE)
_FIRST_TAGS = re.compile(rf"\A(?:\s*{_TAG})+\s*", re.IGNORECASE)


class Template:
    """Templates leave out what they have no place for, in silence. Through this class it all arrives."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any], images: ChatImages | None = None) -> None:
        self._tokenizer, self._arguments, self._images = tokenizer, arguments, images
        self._shows_images: dict[str, bool] = {"user": True}  # by role
        self._left_out = lru_cache(1024)(self._find_left_out)
        self._takes_tools = lru_cache(256)(self._find_takes_tools)
        self._conversions: list[Callable[[dict[str, Any]], dict[str, Any]]] = []
        # Some templates for images read only content parts, and DeepSeek's take arguments only as JSON text.
        for convert, messages, mark in (
            (_with_parts, [ASKED], _QUESTION),
            (_with_arguments_as_text, [ASKED, _calling("mark")], "mark"),
        ):
            if mark not in self.attempt(messages) and mark in self.attempt(list(map(convert, messages))):
                self._conversions.append(convert)
        self.before_question, _, self.after_question = self.attempt([ASKED]).partition(_QUESTION)
        finished = self.attempt([ASKED, _REPLIED], add_generation_prompt=False)
        self.before_reply, _, self.after_last_reply = finished.partition(_QUESTION)[2].partition(_REPLY)
        continued = self.attempt([ASKED, _REPLIED, ASKED])
        self.between_turns = continued.partition(_REPLY)[2].partition(_QUESTION)[0]

    @cached_property
    def text(self) -> str:
        """Holds every token that the template may write."""
        source = self._tokenizer.chat_template
        sources = source.values() if isinstance(source, dict) else [source]
        return "".join([*sources, self.before_question, self.after_question, self.between_turns])

    @property
    def reply_has_a_header(self) -> bool:
        """Whether the model's turn is a series of messages that it begins itself, as gpt-oss's is."""
        begun, opened = (_FINAL_TAGS.sub("", text) for text in (self.before_reply, self.after_question))
        return begun.strip() != opened.strip()

    def wraps(self, text: str) -> bool:
        """Whether the text is what this template makes of one question."""
        before, after, text = self.before_question.strip(), self.after_question.strip(), text.strip()
        return bool(before and after and text.startswith(before) and text.endswith(after))

    def prompt(
        self,
        messages: Messages,
        prefill: Messages,
        tools: Tools | None,
        with_tools: Callable[[Messages, Tools], Messages] = with_tools_listed,
    ) -> str:
        """`prefill` holds the assistant's message that is to be continued, if there is one.

        `with_tools` puts the tools into the messages, if the template would leave them out.
        """
        messages = self._with_images_placed(self._adapted(messages))
        options: dict[str, Any] = {}
        if tools and self._takes_tools(json.dumps(tools), messages[0]["role"]):
            options["tools"] = self._beside_every_tasks(tools)
        elif tools:
            say_once("the chat template would leave out tools, so they are listed before the question")
            messages = with_tools(messages, tools)
        opened = self._render(messages, **options)
        if not prefill or not prefill[0]["content"]:
            return opened
        # The template never sees the prefill, since many would trim it or take its reasoning away.
        reply = prefill[0] | {"content": _REPLY}
        finished = self.attempt([*messages, reply], **options, add_generation_prompt=False)
        begun = finished.rpartition(_REPLY)[0] or opened
        return _before_prefill(prefill[0]["content"], opened, begun) + str(prefill[0]["content"])

    def from_question(self, messages: Messages, **options: Any) -> str:
        """What follows the text of `ASKED`, with which these begin. Empty if the template refuses them."""
        return self.attempt(messages, **options).partition(_QUESTION)[2]

    def finished(self, reply: dict[str, Any], **options: Any) -> str:
        """What follows the text of `ASKED`, if this reply ends the chat. Raises TemplateError."""
        text = self._render([ASKED, reply], **options, add_generation_prompt=False).partition(_QUESTION)[2]
        always_prompts = self.after_question.strip() and self.after_last_reply == self.after_question
        return text.removesuffix(self.after_question) if always_prompts else text

    def without_opening(self, from_question: str) -> str:
        """From the model's first token on. A reasoning block that only prompts have may be missing."""
        if from_question.startswith(self.after_question):
            return from_question.removeprefix(self.after_question)
        return from_question.removeprefix(_FINAL_TAGS.sub("", self.after_question).rstrip(" "))

    def after_templated(self, text: str, rendered: str) -> str:
        """`rendered` begins with `ASKED`. Put a prompt that came templated in place of that."""
        rest = rendered.partition(_QUESTION)[2]
        if text.endswith(self.after_question):
            return text.removesuffix(self.after_question) + rest
        return text + self.without_opening(rest)

    def leaves_out(self, messages: Messages) -> bool:
        return bool(self._left_out(_shape(messages), 0))

    def between_replies(self, messages: Messages) -> str:
        """From the end of one reply of the model's to the start of its next."""
        messages = self._with_images_placed(self._adapted([ASKED, _REPLIED, *messages], 2))
        return self._render(messages).partition(_REPLY)[2]

    def _adapted(self, messages: Messages, told_from: int = 0) -> Messages:
        """Make user's messages of those that would be left out, and text of such tool calls.

        Those from `told_from` on come in mid-episode. They must follow the model's reply, and a template's
        refusal of them is worked around, since it is too late to refuse the task.
        """
        if not (left_out := self._left_out(_shape(messages), told_from)):
            return messages
        adapted: Messages = []
        for index, message in enumerate(messages):
            role = message["role"]
            if index in left_out and role != "user":
                form = "has its tool calls written out" if role == "assistant" else "is sent as the user's"
                say_once(f'the chat template would leave out a "{role}" message, so it {form}')
                role = "assistant" if role == "assistant" else "user"
                message = {"role": role, "content": plain_content(message)}
            if adapted and role == adapted[-1]["role"] == "user":  # many templates want turns to alternate
                content = adapted.pop()["content"] + BETWEEN_MESSAGES + message["content"]
                message = message | {"content": content}
            adapted.append(message)
        if self._left_out(_shape(adapted), told_from):
            roles = ", ".join(message["role"] for message in messages[told_from:])
            raise TemplateError(f"the model's chat template would leave out some of these messages: {roles}")
        return adapted

    def _with_images_placed(self, messages: Messages) -> Messages:
        """Images that the template has no place for go first in the user's next message, or in a new one."""
        if not self._images or not self._images_of(messages):
            return messages
        placed: Messages = []
        moved = ""
        for message in messages:
            role, images = message["role"], self._images_of([message])
            if moved and role == "user":
                message, moved = message | {"content": moved + message["content"]}, ""
            elif moved and role == "assistant":
                placed.append({"role": "user", "content": moved})
                moved = ""
            if images and not self._has_a_place(role, images[0]):
                say_once(f'the chat template has no images in a "{role}" message, so the user sends them')
                moved += "".join(shown.marker for shown in images)
                message = message | {"content": self._images.readable(message["content"])}
            placed.append(message)
        return placed + [{"role": "user", "content": moved}] * bool(moved)

    def _has_a_place(self, role: str, shown: ShownImage) -> bool:
        if role not in self._shows_images:
            message = {"role": role, "content": f"{shown.marker}mark_", "tool_call_id": CALL_ID}
            around = {"tool": [ASKED, _calling("name"), message], "assistant": [ASKED, message, ASKED]}
            text = self.attempt(around.get(role, [message, ASKED]))
            self._shows_images[role] = shown.marker in text and "mark_" in text
        return self._shows_images[role]

    def _images_of(self, messages: Messages) -> list[ShownImage]:
        within = self._images.within if self._images else lambda _: []
        return [shown for message in messages for shown in within(message["content"])]

    def _beside_every_tasks(self, tools: Tools) -> Tools:
        return [tool for tool in self._arguments.get("tools") or () if tool not in tools] + tools

    def _find_takes_tools(self, tools_json: str, first_role: str) -> bool:
        """Some templates write tools only into a system message."""
        tools, messages = json.loads(tools_json), [ASKED]
        if first_role in ("system", "developer"):
            messages.insert(0, {"role": first_role, "content": "a"})
        with_tools = self.attempt(messages, tools=self._beside_every_tasks(tools))
        without = self.attempt(messages, tools=None)
        return all(with_tools.count(name) > without.count(name) for name in map(tool_name, tools))

    def _find_left_out(self, shape: Shape, told_from: int) -> frozenset[int]:
        answers_a_call = {} if told_from else {"tool_call_id": CALL_ID}
        messages, marks = [], []
        for index, (role, calls) in enumerate(shape):
            marks.append([f"mark{index}_{call}_" for call in range(calls or 1)])
            plain = {"role": role, "content": marks[-1][0], **answers_a_call}
            messages.append(_calling(*marks[-1]) if calls else plain)
        text = self.attempt(messages)
        if not told_from:  # if it refuses these, it will refuse the real messages too, and give its reason
            lost = (index for index, own in enumerate(marks) if not all(mark in text for mark in own))
            return frozenset(lost if text else ())
        text = text.partition(marks[told_from - 1][0])[2]
        all_arrive = all(mark in text for (mark,) in marks[told_from:])
        among_told = text.partition(marks[told_from][0])[2].rpartition(marks[-1][0])[0]
        # Some templates open the model's turn after each message, even if another follows.
        opens_a_turn = self.after_question.strip() and self.after_question in among_told
        invents_a_turn = opens_a_turn and ("assistant", 0) not in shape[told_from:]
        return frozenset(() if all_arrive and not invents_a_turn else range(told_from, len(shape)))

    def _render(self, messages: Messages, **options: Any) -> str:
        if not self._images or not (images := self._images_of(messages)):
            return self._apply(messages, **options)
        if sum(message["role"] == "tool" and bool(self._images_of([message])) for message in messages) > 1:
            # Some templates sort results by their calls. Markers that are given as text show the order.
            in_order = self._images.within(self._apply(messages, **options))
            images = in_order if len(in_order) == len(images) else images
        messages = [one | {"content": self._images.for_a_template(one["content"])} for one in messages]
        return self._images.with_markers(self._apply(messages, **options), images)

    def _apply(self, messages: Messages, **options: Any) -> str:
        for convert in self._conversions:
            messages = list(map(convert, messages))
        options = {"add_generation_prompt": True, **self._arguments, **options, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # a template is a program
            raise TemplateError(f"{type(error).__name__}: {error}") from error

    def attempt(self, messages: Messages, **options: Any) -> str:
        """Empty if the template refuses them."""
        try:
            return self._render(messages, **options)
        except TemplateError:
            return ""


def reasoning_tags(text: str) -> list[str]:
    return _REASONING_TAG.findall(text)


def without_outer_tags(text: str, at_start: bool = False) -> str:
    """Without the reasoning tags that it ends with, or else begins with."""
    return (_FIRST_TAGS if at_start else _FINAL_TAGS).sub("", text)


def _shape(messages: Messages) -> Shape:
    return tuple((message["role"], len(message.get("tool_calls") or ())) for message in messages)


def _before_prefill(prefill: str, opened: str, begun: str) -> str:
    """`opened` ends where the model would start to write, and `begun` where a finished reply's text starts.

    They differ where a template opens a reasoning block, writes an empty one, or names a channel. A prefill
    that does so itself takes the place of that.
    """
    if prefill.lstrip().startswith("<|channel|>"):
        return opened
    first_tag = _REASONING_TAG.search(prefill)
    if not first_tag:
        return begun
    if "/" in first_tag[0] and opens_reasoning(opened):  # it closes a block that it leaves to the template
        return opened
    return _FINAL_TAGS.sub("", begun)


def _calling(*names: str) -> dict[str, Any]:
    functions = [{"name": name, "arguments": {}} for name in names]
    calls = [{"id": CALL_ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return (
        message if isinstance(content, list) else message | {"content": [{"type": "text", "text": content}]}
    )


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        if not isinstance(function.get("arguments", ""), str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


@lru_cache(64)
def say_once(warning: str) -> None:
    log.warning(warning)
