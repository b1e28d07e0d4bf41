"""Telling from a reward's parameters which framework it was written for."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any, Literal

from areal_bus.data.columns import ANSWER_KEYS, lookup

Framework = Literal["areal-bus", "AReaL", "verl", "batched verl", "TRL"]
TAKE_A_GROUP = ("TRL", "batched verl")
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_PROMPT_IDS = re.compile(r"(prompt|input)_(ids|tokens|token_ids)")
_LISTS_OF_MESSAGES = re.compile(r"list\[list\[dict[^|]*")


def is_async(function: Any) -> bool:
    """Whether it is an `async def`, or a partial, an object or a decorator around one."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return True
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return inner is not None and is_async(inner)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        named = [item for item in parameters if item.kind in (*_POSITIONAL, Parameter.KEYWORD_ONLY)]
        self.names = [parameter.name for parameter in named]
        self.takes_any_keyword = Parameter.VAR_KEYWORD in kinds
        self._takes_any_position = Parameter.VAR_POSITIONAL in kinds
        self._positional = [parameter.name for parameter in named if parameter.kind in _POSITIONAL]
        self._required = {parameter.name for parameter in named if parameter.default is Parameter.empty}

    def framework(self, row: dict[str, Any]) -> Framework:
        """The row matters because AReaL calls by position: its functions may use any names but columns'."""
        if "solution_str" in self.names:
            return "verl"
        if "solution_strs" in self.names:
            return "batched verl"
        if self._takes_areals_four(row):
            return "AReaL"
        if self.starts_with_the_prompt:
            return "areal-bus"
        return "TRL" if self._is_trls(row) else "areal-bus"

    @property
    def starts_with_the_prompt(self) -> bool:
        return self.names[:2] in (["prompt", "completions"], ["prompt", "completion"], ["prompt", "response"])

    @property
    def wants_messages(self) -> bool:
        """Whether `completions` is annotated as lists of messages, as it is in TRL's own rewards."""
        completions = self._signature.parameters.get("completions")
        annotation = str(completions and completions.annotation).lower().replace("typing.", "")
        return bool(_LISTS_OF_MESSAGES.fullmatch(annotation))

    def keywords(self, positions: int, offered: dict[str, Any]) -> dict[str, Any]:
        """What it takes of `offered` after so many arguments by position. TypeError if it needs more."""
        taken = {key: offered[key] for key in offered if self.takes_any_keyword and key not in self.names}
        for name, key in self.matches(positions, offered).items():
            taken.pop(key, None)
            taken[name] = offered[key]
        self._signature.bind(*[None] * positions, **taken)
        return taken

    def matches(self, positions: int, offered: dict[str, Any]) -> dict[str, str]:
        """For each parameter after those that go by position, the key that spells its name."""
        by_name = self.names[min(positions, len(self._positional)) :]
        return {name: key for name in by_name if (key := lookup(offered, name)[0])}

    def _takes_areals_four(self, row: dict[str, Any]) -> bool:
        """Whether it takes a prompt, a completion and the ids of both, whatever it calls them."""
        if len(self._positional) < 4 and not self._takes_any_position:
            return False
        later, ids = self._positional[1:4], self._positional[2:4]
        if self.starts_with_the_prompt and all(name.endswith("_ids") for name in ids):
            return True
        if not later or self.names[0] in ("response", "completions"):
            return False
        names_the_ids = bool(ids and _PROMPT_IDS.fullmatch(ids[0]))
        if names_the_ids and not self.starts_with_the_prompt:
            return not self._can_be_called_by_name(row)
        unexplained = ids if self.starts_with_the_prompt else later
        if any(lookup(row, name)[0] for name in unexplained):
            return False
        if names_the_ids:
            return True
        # A function of another kind whose columns are missing must get an error, and not ids in their place.
        for position, name in enumerate(self.names):
            if name in _TRL_ARGUMENTS and (position, name) not in ((1, "completions"), (3, "completion_ids")):
                return False
        return self._required.issuperset(unexplained) and {"prompt", *ANSWER_KEYS}.isdisjoint(later)

    def _can_be_called_by_name(self, row: dict[str, Any]) -> bool:
        """Whether our form or TRL's has a value for each of its first four parameters that needs one."""
        first = self.names[0]
        supplied = _TRL_ARGUMENTS if first in _TRL_ARGUMENTS else {first, "prompt"}
        needed = self._required.intersection(self._positional[:4]) - supplied
        return all(lookup(row, name)[0] for name in needed)

    def _is_trls(self, row: dict[str, Any]) -> bool:
        if "completions" in self.names:
            return True
        if not self.names:
            return self.takes_any_keyword and not self._takes_any_position
        if self.names[0] in _TRL_ARGUMENTS:
            return True
        return self.names[0] != "response" and any(
            name not in row for name in self._required & _TRL_ARGUMENTS
        )
