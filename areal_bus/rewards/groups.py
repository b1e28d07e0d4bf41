"""Grading a group with the rewards that take all of its answers in one call.

Each answer is first graded alone, as soon as it ends, with `in_group` set. Only graders import the rewards,
so it is their `Score` that says whether more is to come: it then has `marks` and no reward. Once every
answer has ended, `finish_group` asks for the remaining marks in one request.
"""

from collections.abc import Awaitable, Callable, Sequence

import xxhash

from areal_bus.config.schema import RewardConfig
from areal_bus.events import Grade, Score
from areal_bus.rewards.marks import total

Ask = Callable[[Grade], Awaitable[Score]]


async def finish_group(
    config: RewardConfig, name: str, requests: Sequence[Grade], scores: Sequence[Score], ask: Ask
) -> list[Score]:
    """The final scores. Answers whose score is final already are still shown to the reward, as in TRL."""
    if all(score.marks is None for score in scores):
        return list(scores)
    reply = await ask(_group_request(name, requests))
    finished = []
    for first, second in zip(scores, reply.group or [reply] * len(scores), strict=True):
        if first.marks is None:
            finished.append(first)
        elif second.marks is None:
            finished.append(Score(key=first.key, error=second.error))
        else:
            finished.append(total(config, first.key, first.marks | second.marks))
    return finished


def joined(config: RewardConfig, key: str, scores: Sequence[Score]) -> Score:
    """One score from those of graders that each called some of the rewards."""
    if len(scores) == 1:
        return scores[0]
    score = _union(key, scores)
    if score.error:
        return score
    if scores[0].group:
        members = zip(*(part.group or () for part in scores), strict=True)
        return Score(key=key, group=[_union("", parts) for parts in members])
    marks = score.marks or {}
    return total(config, key, marks) if len(marks) == len(config.weights) else score


def _union(key: str, scores: Sequence[Score]) -> Score:
    if errors := [score.error for score in scores if score.error]:
        return Score(key=key, error=errors[0])
    return Score(
        key=key, marks={name: mark for score in scores for name, mark in (score.marks or {}).items()}
    )


def _group_request(name: str, requests: Sequence[Grade]) -> Grade:
    """The task travels once: an answer has empty `columns_json` unless its row differs from the first."""
    task, members, hasher = requests[0], [], xxhash.xxh32()
    for request in requests:
        hasher.update(request.key.encode(errors="replace"))
        details = request.details
        member = Grade(
            key="",
            response=request.response,
            columns_json="" if request.columns_json == task.columns_json else request.columns_json,
            raw_response_ids=request.raw_response_ids,
            details=details and details.model_copy(update={"whole_text": None, "whole_prompt": None}),
        )
        members.append(member)
    key = f"{name}/group/0/{hasher.hexdigest()}"
    shared = task.model_dump(include={"columns_json", "prompt", "task_source"})
    return Grade(key=key, response="", group=members, **shared)
