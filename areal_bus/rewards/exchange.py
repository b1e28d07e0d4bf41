"""What the judge and the classifier read of an attempt."""

from typing import NamedTuple

from areal_bus.data.prompts import Messages, Prompt, split_prefill
from areal_bus.rewards.frameworks import Attempt
from areal_bus.rewards.reasoning import after_reasoning


class Exchange(NamedTuple):
    messages: Messages  # the task's, without the chat template of the model in training
    response: str | None  # None if it is all unfinished reasoning


def exchange_of(attempt: Attempt, with_reasoning: bool) -> Exchange:
    stored = attempt.details.prompt_json
    prompt = Prompt.from_json(stored) if stored else Prompt(attempt.prompt)
    if isinstance(prompt.content, str):
        text, prefill = prompt.content.removesuffix(prompt.prefill), prompt.prefill
        messages = [{"role": "user", "content": text}] if text else []
    else:
        messages, begun = split_prefill(prompt.content)
        prefill = "".join(message["content"] for message in begun)
    is_the_first_turn = attempt.details.turns <= 2
    response = prefill * is_the_first_turn + attempt.response
    if with_reasoning:
        return Exchange(messages, response)
    final = after_reasoning(response, attempt.reasoning_opened)
    return Exchange(messages, final if final is None or final == response else final.lstrip())
