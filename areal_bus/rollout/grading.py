"""What one episode asks of the reward workers."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import xxhash

from areal_bus.errors import RunFailed
from areal_bus.events import Details, Grade, Reply, Score
from areal_bus.records import Progress, pack_ids
from areal_bus.rollout.chat import Chat, Passage
from areal_bus.rollout.tree import EpisodeTree
from areal_bus.system.meter import Meter


class AnswerFailed(Exception):
    """It costs one answer, whose error is this message."""


class GradingFailed(AnswerFailed):
    pass


class Requests:
    """Names and sends one answer's requests."""

    def __init__(self, name: str, send: Callable[[Grade], Awaitable[Reply]], meter: Meter) -> None:
        self._name, self._send, self._meter = name, send, meter
        self._count = 0

    def make(self, text: str, **fields: Any) -> Grade:
        # An evaluation's leases recur after a controller's restart, so the name alone might get an old score.
        key = f"{self._name}/{self._count}/{xxhash.xxh32_hexdigest(text.encode(errors='replace'))}"
        self._count += 1
        return Grade(key=key, response=text, **fields)

    async def ask(self, request: Grade) -> Score:
        try:
            with self._meter.doing("awaiting_rewards"):
                score = await self._send(request)
        except RunFailed as error:  # too large to send, which is no reason for the generator to die
            advice = "Lower rollout.max_new_tokens or rollout.group_size, or shorten the row."
            return Score(key=request.key, error=f"{error} {advice}")
        assert isinstance(score, Score)
        return score


class Written(NamedTuple):
    """What a user's reward may ask for beside the response."""

    prompt: Passage
    ids: list[int]  # all that follow the prompt
    response_ids: list[int] | None  # None if the model did not write this very response
    turns: int


def written_in_chats(prompt: Passage, tree: EpisodeTree, replies: int) -> Written:
    """All of the tree counts, or a short last branch would escape a penalty on length."""
    return Written(prompt, tree.answer(None, False, None).ids.tolist(), None, 2 * replies)


async def users_fields(
    chat: Chat, response: str, written: Written, progress: Progress | None
) -> dict[str, Any]:
    texts = await _other_texts(chat, written.prompt, response, written.response_ids)
    return {
        "prompt": written.prompt.text,
        "raw_prompt_ids": pack_ids(written.prompt.ids),
        "raw_response_ids": pack_ids(written.ids),
        "details": texts.model_copy(update={"turns": written.turns, "progress": progress}),
    }


async def _other_texts(chat: Chat, prompt: Passage, response: str, ids: list[int] | None) -> Details:
    """Each framework decodes in its own way."""
    texts = {"whole_prompt": _unless(prompt.text, await chat.whole_text(prompt.ids))}
    if ids is not None:
        texts["plain_text"] = _unless(response, await chat.text(ids, skip_special=True))
        texts["whole_text"] = _unless(response, await chat.whole_text(ids))
        if message := await chat.parsed_reply(ids, prompt.ids):
            texts["message_json"] = json.dumps(message, default=str)
    return Details.model_validate(texts)


def _unless(known: str, text: str) -> str | None:
    return None if text == known else text
