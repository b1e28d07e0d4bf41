"""Calling a user's reward in the way that it was written for: ours, AReaL's, verl's or TRL's."""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from areal_bus.rewards.reference import BadRow
from areal_bus.tasks.columns import PROMPT_KEYS, lookup, quoted, structured, value_of
from areal_bus.tasks.layouts import as_messages


class Attempt(NamedTuple):
    response: str
    row: dict[str, Any]
    prompt: str = ""  # as the model saw it
    prompt_ids: tuple[int, ...] = ()
    response_ids: tuple[int, ...] = ()
    reasoning_opened: bool = False


Reward = Callable[[Attempt], float | None]  # None if it does not apply to this row


def adapt(function: Callable[..., Any]) -> Reward:
    signature = inspect.signature(function)
    parameters = signature.parameters
    names = [
        name for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    takes_anything = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    loop = asyncio.new_event_loop()  # one for all calls, because clients and sessions are bound to theirs

    def call(arguments: list[Any], offered: dict[str, Any], as_list: bool = False) -> Any:
        row = {key: [value] for key, value in offered.items()} if as_list else offered
        options = {key: value for key, value in row.items() if key not in names} if takes_anything else {}
        for name in names[len(arguments) :]:
            if key := lookup(row, name)[0]:
                options.pop(key, None)
                options[name] = row[key]
        try:
            signature.bind(*arguments, **options)
        except TypeError as error:
            raise BadRow(
                f"the reward function, taken to have {kind} signature, cannot be called: {error}. "
                f"The row has {quoted(offered)}."
            ) from None
        result = function(*arguments, **options)
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def ours(attempt: Attempt) -> float:
        extras = {"prompt": attempt.prompt} if "prompt" in names else {}
        return _number(call([attempt.response], extras | attempt.row))

    def areal(attempt: Attempt) -> float:
        given: list[Any] = [attempt.prompt, attempt.response]
        if len(names) > 3 and all(name.endswith("_ids") for name in names[2:4]):
            given += [list(attempt.prompt_ids), list(attempt.response_ids)]
        return _number(call(given, attempt.row))

    def verl(attempt: Attempt) -> float:
        row = attempt.row
        options = {
            "data_source": value_of(row, "data_source"),
            "solution_str": attempt.response,
            "ground_truth": value_of(row, "reward_model.ground_truth", "answer"),
            "extra_info": structured(value_of(row, "extra_info")) or row,
        }
        return _number(call([], options))

    def trl(attempt: Attempt) -> float | None:
        given = value_of(attempt.row, *PROMPT_KEYS) or attempt.prompt
        messages = as_messages(given)
        ours = {
            "prompts": messages or given,
            "completions": [{"role": "assistant", "content": attempt.response}]
            if messages
            else attempt.response,
            "completion_ids": list(attempt.response_ids),
        }
        scores = call([], attempt.row | ours, as_list=True)
        if not hasattr(scores, "__len__") or len(scores) != 1:
            raise TypeError(
                f"the reward function returned {scores!r:.200} for one completion, not a list of one"
            )
        return None if scores[0] is None else _number(scores[0])

    if "solution_str" in names:
        kind, reward = "verl's", cast(Reward, verl)
    elif names[:1] == ["prompt"] and names[1:2] in (["completions"], ["completion"], ["response"]):
        kind, reward = "AReaL's", areal
    else:
        kind, reward = ("TRL's", trl) if "completions" in names else ("our", ours)
    return reward


def _number(result: Any) -> float:
    value: Any = result.get("score", result.get("reward")) if isinstance(result, dict) else result
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise TypeError(f"the reward function returned {result!r:.200}, not a finite number")
    return float(value)
