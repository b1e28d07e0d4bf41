"""The reward for a task of reasoning-gym: what its own scorer gives the response's final answer."""

import math
import re
from typing import Any

from areal_bus.data.references import boxes
from areal_bus.rewards.reasoning import after_reasoning
from areal_bus.sandbox.client import Sandbox

_FENCED = re.compile(r"```(?:[a-z]*\n)?(.*?)```", re.DOTALL)
_ANNOUNCED = re.compile(r"\banswer(?:\*\*)?(?: is\b:?|:)(?:\*\*)?", re.IGNORECASE)
_AS_TEXT = re.compile(r"\\text\{([^{}]*)\}")


def gym_reward(
    response: str, row: dict[str, Any], scoring: dict[str, Any], sandbox: Sandbox, reasoning_opened: bool
) -> float:
    answer = final_answer(after_reasoning(response, reasoning_opened) or "")
    if not answer:
        return 0.0
    entry = {"question": row.get("question"), "answer": row.get("answer"), "metadata": scoring["metadata"]}
    outcome = sandbox.score_for_gym(scoring["name"], scoring["options"], entry, answer)
    score = float(outcome.output) if outcome.succeeded else 0.0  # such as 9**9**9, which runs out of time
    return score if math.isfinite(score) else 0.0


def final_answer(text: str) -> str:
    """The last <answer>, or else the last box, or else what follows the last "Answer:", or else all."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    elif found := boxes(text):
        text = _AS_TEXT.sub(r"\1", found[-1][0])
    elif len(parts := _ANNOUNCED.split(text)) > 1:
        text = parts[-1].strip()
        if "\n" not in text:  # the end of a sentence. In a grid, a dot is a cell.
            text = text.removesuffix(".").removeprefix("**").removesuffix("**")
    fenced = _FENCED.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()
