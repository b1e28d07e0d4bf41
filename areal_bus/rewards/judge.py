"""The `judge` reward: another model scores the answer by a rubric."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from areal_bus.config.schema import Config
from areal_bus.data.choices import RIGHT_CHOICE
from areal_bus.data.references import BadRow
from areal_bus.models.reward_models import require_complete
from areal_bus.rewards.exchange import exchange_of
from areal_bus.rewards.frameworks import Attempt
from areal_bus.rewards.judge_client import JudgeClient
from areal_bus.rewards.judge_prompt import JudgePrompt

_LONGEST_REASON = 2000


def create(config: Config) -> Callable[[Attempt], Awaitable[dict[str, Any]]]:
    settings = config.reward.judge
    require_complete(settings)
    client, rubric = JudgeClient(settings), settings.rubric
    assert isinstance(rubric, str), "loading a config reads the rubric's file"

    async def judge(_attempt: Attempt) -> dict[str, Any]:
        messages, response = exchange_of(_attempt, settings.reads_reasoning)
        if response is None:
            return {"score": 0.0, "reason": "The answer never finished its reasoning, so it was not judged."}
        prompt = JudgePrompt(rubric, settings.scale, messages, response, _reference(_attempt.row))
        reply = await client.ask(prompt.messages)
        try:
            score, reason = prompt.verdict(reply.text)
        except BadRow as error:
            raise BadRow(f"the judge's reply {error}: {client.excerpt(reply.text)}") from None
        reason = client.without_the_key(reason or reply.reasoning.strip())
        if len(reason) > _LONGEST_REASON:  # the conclusion comes last
            reason = "..." + reason[3 - _LONGEST_REASON :]
        return {"score": score, "reason": reason, "retries": reply.retries}

    return judge


def _reference(row: dict[str, Any]) -> str | None:
    choice, answer = row.get(RIGHT_CHOICE), row.get("answer")
    if isinstance(choice, dict) and "label" in choice:  # the row's own value may count the choices from 0
        return f"{choice['label']}. {choice.get('text') or ''}".strip()
    if answer in (None, "", []):
        return None
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
