"""Between text and token ids, off the event loop."""

import json
from pathlib import Path

import structlog
from jinja2 import TemplateError

from areal_bus.background import Lane
from areal_bus.errors import UserError
from areal_bus.models.source import text_config
from areal_bus.records import Task

log = structlog.get_logger()


class Chat:
    def __init__(self, model: Path) -> None:
        from transformers import AutoTokenizer  # takes seconds, so it waits for a thread

        self._lane = Lane("tokenizer")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{model}: cannot load its tokenizer: {error}") from None
        self.stop_ids = self._stop_ids(model)

    async def prompt_ids(self, task: Task) -> list[int]:
        """Empty if the chat template refuses the task."""
        try:
            return await self._lane(self._encode, json.loads(task.messages_json))
        except TemplateError as error:
            log.warning("the chat template refuses a task", row=task.row, error=str(error))
            return []

    async def text(self, ids: list[int]) -> str:
        """For graders and people only: encoding it again would not give the same ids."""
        text: str = await self._lane(self._tokenizer.decode, ids, skip_special_tokens=True)
        return text

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return list(tokenizer.encode("\n\n".join(message["content"] for message in messages)))
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False))  # the template has added them

    def _stop_ids(self, model: Path) -> frozenset[int]:
        """All that is taken from generation_config.json. Its sampling settings would bias the logprobs."""
        named = [self._tokenizer.eos_token_id]
        if (generation := model / "generation_config.json").exists():
            named.append(json.loads(generation.read_text()).get("eos_token_id"))
        else:
            named.append(text_config(model).get("eos_token_id"))
        return frozenset(
            token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])
        )
