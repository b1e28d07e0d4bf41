"""A plain Python function as a tool: its description for the model, and calling it as the model asks."""

import asyncio
import inspect
import json
from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from areal_bus.rollout.calls import CallRefused

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
Content = str | list[dict[str, Any]]
WithImages = Callable[[Any], Awaitable[Content | None]]  # None for a result that has none


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises TypeError if the model could not call it."""
        if not callable(function):
            raise TypeError(f"A tool must be a function, not {function!r:.100}.")
        self._function = self._inner = function
        fixed: set[str] = set()
        while isinstance(self._inner, partial):  # what it has fixed is not the model's to choose
            fixed.update(self._inner.keywords)
            self._inner = self._inner.func
        self.name: str = getattr(function, "__name__", None) or getattr(self._inner, "__name__", "")
        if not self.name or self.name == "<lambda>":
            raise TypeError(
                f"The tool {function!r:.100} has no name. Define it with def, or set its __name__."
            )
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        if any(one.kind is one.POSITIONAL_ONLY and one.default is one.empty for one in parameters):
            raise TypeError(f"The tool {self.name} must take its arguments by name.")
        self._fixed, hints = fixed, _hints(self._inner)
        self._types = {
            one.name: _adapter(hints.get(one.name, one.annotation))
            for one in parameters
            if one.kind in _BY_NAME and one.name not in fixed
        }

    def describe(self) -> dict[str, Any]:
        """As transformers does. Where it cannot, from whatever docstring and type hints there are."""
        from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

        properties = {name: dict(_schema(adapter)) for name, adapter in self._types.items()}
        definitions = {name: one for own in properties.values() for name, one in own.pop("$defs", {}).items()}
        # transformers would call a class of the user's just an object.
        has_classes = definitions or any("title" in schema for schema in properties.values())
        if self._function is self._inner and not has_classes:
            with suppress(Exception):
                return dict(get_json_schema(self._function))
        summary, described, _ = parse_google_format_docstring(inspect.getdoc(self._inner) or "")
        for name, schema in properties.items():
            schema["description"] = described.get(name) or schema.get("description", "")
        required = [
            name for name in properties if self._signature.parameters[name].default is inspect.Parameter.empty
        ]
        parameters = {"type": "object", "properties": properties, "required": required}
        parameters |= {"$defs": definitions} if definitions else {}
        function = {"name": self.name, "description": summary or "", "parameters": parameters}
        return {"type": "function", "function": function}

    async def call(self, arguments: dict[str, Any], with_images: WithImages | None = None) -> Content:
        """What the model is told: the result, or what went wrong."""
        try:
            checked = self._checked(arguments)
        except TypeError as error:
            return f"Error: bad arguments for {self.name}: {error}"
        try:
            if inspect.iscoroutinefunction(self._function):
                result = await self._function(**checked)
            else:
                result = await asyncio.to_thread(self._in_thread, checked)
                result = await result if inspect.isawaitable(result) else result
        except BdbQuit:  # the user has quit the debugger of `areal-bus try`
            raise
        except (Exception, SystemExit) as error:
            return _failure(error)
        try:
            return (await with_images(result) if with_images else None) or as_text(result)
        except CallRefused:  # a mistake of the tool's author, which the model cannot mend
            raise
        except Exception as error:
            return _failure(error)

    def _in_thread(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._function(**arguments)
        except StopIteration as error:  # a future cannot hold it, and would never be done
            return _failure(error)

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(self._fixed & arguments.keys()):
            raise TypeError(f"got an unexpected keyword argument '{taken[0]}'")
        self._signature.bind(**arguments)
        checked = json.loads(json.dumps(arguments))  # the tool must not change the chat's own
        for name in filter(checked.__contains__, self._types):
            if checked[name] is None and self._signature.parameters[name].default is None:
                continue
            try:
                checked[name] = self._types[name].validate_python(checked[name])
            except ValidationError as error:
                first = error.errors()[0]
                raise TypeError(f"{'.'.join(map(str, [name, *first['loc']]))}: {first['msg']}") from None
        return dict(checked)


def as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    return json.dumps(to_jsonable_python(result, fallback=_listed), ensure_ascii=False)


def _failure(error: BaseException) -> str:
    return f"Error: {type(error).__name__}: {error}".removesuffix(": ")


def _listed(value: Any) -> Any:
    """Arrays become lists, and other objects that JSON lacks become their text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    with suppress(NameError, TypeError):  # a hint may name what is imported only for type checkers
        return get_type_hints(function, include_extras=True)
    return {}


def _adapter(hint: Any) -> TypeAdapter[Any]:
    """A hint that JSON cannot satisfy counts as none."""
    if hint is not inspect.Parameter.empty and not isinstance(hint, str):
        with suppress(PydanticUserError, TypeError):
            return _cached_adapter(hint)
    return _cached_adapter(Any)


@lru_cache(1024)
def _cached_adapter(hint: Any) -> TypeAdapter[Any]:
    """Tools are often defined anew in each episode, and an adapter is slow to build."""
    adapter: TypeAdapter[Any] = TypeAdapter(hint)
    _schema(adapter)
    return adapter


@lru_cache(1024)
def _schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema()
