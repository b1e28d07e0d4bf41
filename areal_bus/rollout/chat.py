"""Between text and token ids, off the event loop."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import structlog
from jinja2 import TemplateError

from areal_bus.config.images import ImagesConfig
from areal_bus.config.schema import DataConfig
from areal_bus.data.prompts import BETWEEN_MESSAGES, Prompt, Tools
from areal_bus.data.templated import closes
from areal_bus.errors import UserError
from areal_bus.images import Image, ImageStore
from areal_bus.models.image_processor import processors_template
from areal_bus.records import Task
from areal_bus.rewards.reasoning import after_reasoning, opens_reasoning
from areal_bus.rollout.calls import Message
from areal_bus.rollout.chat_format import ChatFormat
from areal_bus.rollout.chat_images import (
    READABLE,
    ChatImages,
    ShownImage,
    with_shown_images,
    without_image_tokens,
)
from areal_bus.rollout.control_tokens import ControlTokens, unescaped
from areal_bus.rollout.prompt_encoder import PromptEncoder
from areal_bus.rollout.reply_writer import ReplyWriter
from areal_bus.rollout.template import Template
from areal_bus.rollout.turn_ends import TurnEnds, models_stop_ids
from areal_bus.store.image_files import BadImage
from areal_bus.system.threads import SerialThread

log = structlog.get_logger()


class Passage(NamedTuple):
    text: str
    ids: list[int]
    prefill: str = ""  # the end of a prompt's text, if the row has begun the model's turn
    images: Sequence[ShownImage] = ()  # a prompt's. Its text only names them.

    @property
    def in_reasoning(self) -> bool:
        """Whether the model's next token is inside a reasoning block."""
        return after_reasoning(self.prefill, opens_reasoning(self.text.removesuffix(self.prefill))) is None


def load_tokenizer(model: Path) -> Any:
    from transformers import AutoTokenizer  # takes seconds, so it waits for a thread

    try:
        # Mistral's own format, chosen wherever vLLM has installed its library, has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, mistral_format=False)
        tokenizer.chat_template = processors_template(Path(model)) or tokenizer.chat_template
    except (OSError, ValueError) as error:
        raise UserError(f"{model}: cannot load its tokenizer: {error}") from None
    return tokenizer


def _template_of(tokenizer: Any, config: DataConfig, images: ChatImages) -> Template | None:
    if not tokenizer.chat_template:
        return None
    template = Template(tokenizer, config.chat_template_args, images)
    # Unlike a tokenizer, a processor adds the start token to a template that lacks it.
    adds_a_start = images.are_read and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    lacks_it = adds_a_start and not template.before_question.startswith(tokenizer.bos_token)
    if not (lacks_it and isinstance(tokenizer.chat_template, str)):
        return template
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    return Template(tokenizer, config.chat_template_args, images)


class Chat:
    def __init__(self, model: Path, config: DataConfig, images: ImagesConfig | None = None) -> None:
        self.thread = SerialThread("tokenizer")
        self._tokenizer = tokenizer = load_tokenizer(model)
        self.images = ChatImages(Path(model), images or ImagesConfig())
        # Even a template that is not applied says which tokens mark turns, and how its prompts look.
        template = _template_of(tokenizer, config, self.images)
        self._template = template if config.chat_template else None
        own_stop_ids = models_stop_ids(model, tokenizer)
        self._controls = ControlTokens(
            tokenizer, template.text if template else "", own_stop_ids, self.images
        )
        self._prompts = PromptEncoder(tokenizer, self._controls, template, config.chat_template)
        response_template = getattr(tokenizer, "response_template", None)
        self.format = ChatFormat(self._controls, self._prompts, self._template, response_template)
        self._ends = TurnEnds(template, self._controls)
        self.stop_ids = (own_stop_ids | self._ends.stop_ids) if self._template else own_stop_ids
        self._hidden_ids = self.stop_ids | {tokenizer.pad_token_id}
        self._writer = ReplyWriter(self._controls, template, response_template)
        self._plain_writer = ReplyWriter(self._controls, None, None)

    async def prompt(self, task: Task, store: ImageStore | None = None) -> Passage | None:
        """None if the chat template refuses the task."""
        try:
            shown = await self.fetch_images(task, store)
            return await self.thread(self.encode, task, [one.image for one in shown])
        except TemplateError as error:
            log.warning("the chat template refuses a task", row=task.row, error=str(error))
            return None

    async def fetch_images(self, task: Task, store: ImageStore | None) -> list[ShownImage]:
        """While they are held, `encode` has no image to process. Raises TemplateError."""
        if not (task.images and store):
            return []
        images = await asyncio.gather(*map(store.get, task.images))
        return await self.images.thread(self._show, images)

    def _show(self, images: Iterable[Image]) -> list[ShownImage]:
        try:
            return list(map(self.images.show, images))
        except BadImage as error:
            raise TemplateError(f"one of its images {error}") from error

    def stop_ids_for(self, prompt: Passage) -> frozenset[int]:
        """Those of `stop_ids`, and the template's end of turn if the prompt came with the template."""
        return (self.stop_ids | self._ends.stop_ids) if self._ends.apply_to(prompt.ids) else self.stop_ids

    async def next_turn(
        self,
        text: str,
        role: str,
        after_a_stop: bool,
        earlier: Sequence[tuple[str, str]] = (),
        last_id: int | None = None,
    ) -> Passage:
        """All that stands between the model's last token, `last_id`, and its next, when `role` says `text`.

        `earlier` holds the text and role of each message that came before it since that token.
        """
        return await self.thread(self._next_turn, [*earlier, (text, role)], after_a_stop, last_id)

    async def passage(self, text: str) -> Passage:
        """Text within the model's turn. Its control tokens are real."""
        ids = await self.thread(self._tokenizer.encode, text, add_special_tokens=False)
        return Passage(text, ids)

    async def text(self, ids: list[int], skip_special: bool = False) -> str:
        """All but the tokens that end or pad a turn, or with `skip_special` all but the special ones.

        For graders and people only: encoding it again would not give the same ids.
        """
        if not skip_special:
            ids = self._ends.without_closing([token for token in ids if token not in self._hidden_ids])
        return str(await self.thread(self._tokenizer.decode, ids, skip_special_tokens=skip_special))

    async def whole_text(self, ids: list[int]) -> str:
        """With every token, the stop token too."""
        return await self.thread(self.readable, ids)

    def decode(self, ids: Sequence[int]) -> str:
        """With every token, on this thread."""
        return str(self._tokenizer.decode(list(ids)))

    def readable(self, ids: Sequence[int], follows_others: bool = False) -> str:
        """As `decode`, with one word in place of an image's tokens."""
        first, *others = without_image_tokens(ids)
        begun = self.format.decode(first) if follows_others else self.decode(first)
        return READABLE.join([begun, *map(self.format.decode, others)])

    async def parsed_reply(self, ids: list[int], prompt_ids: list[int]) -> dict[str, Any] | None:
        """The message that the tokenizer's `response_template` reads. None if it has none, or it fails."""
        if getattr(self._tokenizer, "response_template", None) is None:
            return None
        try:
            message = await self.thread(self._tokenizer.parse_response, ids, prefix=prompt_ids)
            content = (message.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
        except Exception:  # the model may write anything
            return None
        return {**message, "content": content}

    def encode(self, task: Task, images: Iterable[Image] = ()) -> Passage:
        """As `prompt`, but on this thread, and a refusal is a TemplateError. `images` are the task's."""
        shown = self._show(images)
        if missing := set(task.images) - {one.image.digest for one in shown}:
            raise ValueError(f"the task's image {missing.pop()} was not given")
        text, ids, prefill = self._prompts.encode(
            Prompt.from_json(with_shown_images(task.prompt_json, shown))
        )
        return Passage(self.images.readable(text), ids, prefill, shown)

    def written(self, reply: Message, prompt: Passage, context: str, tools: Tools) -> tuple[str, str]:
        """What the model would write after `context` to give this reply: escaped text, and a stop token.

        `prompt` is the task's, with which `context` begins. It runs on this thread, and raises TemplateError.
        """
        is_templated = bool(self._template) or self._ends.apply_to(prompt.ids)
        writer = self._writer if is_templated else self._plain_writer
        ids = [
            *(self.format.call_stop_ids if reply.get("tool_calls") else ()),
            *(sorted(self._ends.stop_ids) if is_templated else ()),
            self._tokenizer.eos_token_id,
            *sorted(self.stop_ids),
        ]
        ends = self._tokenizer.convert_ids_to_tokens([token for token in ids if token is not None])
        if not ends:
            raise TemplateError("the model has no token that ends a reply. Set its tokenizer's eos_token")
        return writer.continued(reply, ends) if prompt.prefill else writer.write(reply, context, tools, ends)

    def _next_turn(self, told: list[tuple[str, str]], after_a_stop: bool, last_id: int | None) -> Passage:
        messages = [{"role": role, "content": self._controls.escape(text, role)} for text, role in told]
        if not self._template:
            between = BETWEEN_MESSAGES.join(["", *(message["content"] for message in messages), ""])
            return Passage(self.images.readable(unescaped(between)), self._controls.encode(between))
        between = self._template.between_replies(messages)
        ids = self._controls.encode(between)
        if after_a_stop and (end := self._written_by_model(between, last_id)):
            between, ids = between.partition(end)[2], ids[ids.index(self._controls.ids[end]) + 1 :]
        return Passage(self.images.readable(unescaped(between)), ids)

    def _written_by_model(self, between: str, last_id: int | None) -> str | None:
        """The template's token whose place the model's own stop token has taken."""
        markers, closing = self._controls.markers(between), self._ends.closing
        if closing and markers[: len(closing)] == closing:
            end = closing[-1]
        elif markers and between.startswith(markers[0]) and self._controls.ids[markers[0]] in self.stop_ids:
            end = markers[0]
        else:
            return None
        # GLM stops at the next speaker's token, which is still needed if the model wrote another.
        return end if closes(end) or last_id in (None, self._controls.ids[end]) else None
