"""Calling a user's reward in the way that it was written for: ours, AReaL's, verl's or TRL's."""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from areal_bus.data.columns import PROMPT_KEYS, lookup, quoted, structured, value_of
from areal_bus.data.layouts import as_messages
from areal_bus.data.references import BadRow


class Attempt(NamedTuple):
    response: str
    row: dict[str, Any]
    prompt: str = ""  # as the model saw it
    prompt_ids: tuple[int, ...] = ()
    response_ids: tuple[int, ...] = ()
    reasoning_opened: bool = False


Reward = Callable[[Attempt], float | None]  # None if it does not apply to this row


class RewardAdapter:
    """`reward` calls the user's function with the arguments that its signature asks for."""

    reward: Reward

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, inspect.signature(function)
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        self._takes_anything = inspect.Parameter.VAR_KEYWORD in kinds.values()
        variadic = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
        self._names = names = [name for name, kind in kinds.items() if kind not in variadic]
        # One loop for all calls, because an async client is bound to its loop.
        self._loop = asyncio.new_event_loop()
        if "solution_str" in names:
            self._kind, self.reward = "verl's", self._verl
        elif names[:1] == ["prompt"] and names[1:2] in (["completions"], ["completion"], ["response"]):
            self._kind, self.reward = "AReaL's", self._areal
        elif "completions" in names:
            self._kind, self.reward = "TRL's", self._trl
        else:
            self._kind, self.reward = "our", self._ours

    def _ours(self, attempt: Attempt) -> float:
        extras = {"prompt": attempt.prompt} if "prompt" in self._names else {}
        return _number(self._call([attempt.response], extras | attempt.row))

    def _areal(self, attempt: Attempt) -> float:
        given: list[Any] = [attempt.prompt, attempt.response]
        if len(self._names) > 3 and all(name.endswith("_ids") for name in self._names[2:4]):
            given += [list(attempt.prompt_ids), list(attempt.response_ids)]
        return _number(self._call(given, attempt.row))

    def _verl(self, attempt: Attempt) -> float:
        row = attempt.row
        options = {
            "data_source": value_of(row, "data_source"),
            "solution_str": attempt.response,
            "ground_truth": value_of(row, "reward_model.ground_truth", "answer"),
            "extra_info": structured(value_of(row, "extra_info")) or row,
        }
        return _number(self._call([], options))

    def _trl(self, attempt: Attempt) -> float | None:
        given = value_of(attempt.row, *PROMPT_KEYS) or attempt.prompt
        messages, reply = as_messages(given), [{"role": "assistant", "content": attempt.response}]
        ours = {
            "prompts": messages or given,
            "completions": reply if messages else attempt.response,
            "completion_ids": list(attempt.response_ids),
        }
        scores = self._call([], {key: [value] for key, value in (attempt.row | ours).items()})
        if not hasattr(scores, "__len__") or len(scores) != 1:
            raise TypeError(
                f"the reward function returned {scores!r:.200} for one completion, not a list of one"
            )
        return None if scores[0] is None else _number(scores[0])

    def _call(self, arguments: list[Any], offered: dict[str, Any]) -> Any:
        options = {key: offered[key] for key in offered if self._takes_anything and key not in self._names}
        for name in self._names[len(arguments) :]:
            if key := lookup(offered, name)[0]:
                options.pop(key, None)
                options[name] = offered[key]
        try:
            self._signature.bind(*arguments, **options)
        except TypeError as error:
            raise BadRow(
                f"the reward function, taken to have {self._kind} signature, cannot be called: {error}. "
                f"The row has {quoted(offered)}."
            ) from None
        result = self._function(*arguments, **options)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result


def _number(result: Any) -> float:
    value: Any = result.get("score", result.get("reward")) if isinstance(result, dict) else result
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise TypeError(f"the reward function returned {result!r:.200}, not a finite number")
    return float(value)
