"""Tests calling a program in another process.

Plain values cross as copies, so that comparing them runs none of the program's code. Any other object stays
where it is, and the tests get a handle that equals only itself.
"""

import builtins
import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any, NoReturn

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_FROM_TEXT: dict[str, Any] = {"complex": complex, "Decimal": Decimal, "Fraction": Fraction}


def _call(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The result, and if that is None, the arguments too, since the function may have changed them."""
    result = function(*arguments, **options)
    return result, arguments if result is None else ()


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "get": getattr,
    "set": setattr,
    "call": _call,
    "item": lambda container, key: container[key],
    "list": list,
    "next": lambda iterator: list(islice(iterator, 1)),
    "len": len,
    "bool": bool,
    "str": str,
}


def _encode(value: Any, handle_of: Callable[[Any], int]) -> Any:
    is_small_int = type(value) is int and abs(value) < 1 << 62
    if value is None or isinstance(value, bool | float | str) or is_small_int:
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[_encode(item, handle_of) for item in pair] for pair in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [_encode(item, handle_of) for item in value]]
    if type(value) in _FROM_TEXT.values():
        return [type(value).__name__, str(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _encode(value.tolist(), handle_of)
    return ["handle", handle_of(value)]


def _decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    match data:
        case ["int", digits]:
            return int(digits, 16)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["dict", pairs]:
            return {_decode(key, object_of): _decode(value, object_of) for key, value in pairs}
        case ["handle", int(number)]:
            return object_of(number)
        case [name, list(items)]:
            return _CONTAINERS[name](_decode(item, object_of) for item in items)
        case [name, str(text)]:
            return _FROM_TEXT[name](text)
    return data


class _Channel:
    def __init__(self) -> None:
        self._incoming, self._outgoing = os.fdopen(4, encoding="ascii"), os.fdopen(5, "w", encoding="ascii")

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self._outgoing, flush=True)

    def receive(self) -> Any:
        line = self._incoming.readline()
        return json.loads(line) if line else _give_up()


def _give_up() -> NoReturn:
    os._exit(1)  # not an exception, which a test that expects one might take for success


def serve(module: Any) -> None:
    channel, objects = _Channel(), {0: module}

    def handle_of(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    while True:
        operation, operands = channel.receive()
        try:
            result = _OPERATIONS[operation](*_decode(operands, objects.__getitem__))
            channel.send(["returned", _encode(result, handle_of)])
        except Exception as error:
            kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            channel.send(["raised", kind.__name__])


class Caller:
    def __init__(self) -> None:
        self.calls = 0
        self._channel = _Channel()
        self._handles: dict[int, Handle] = {}

    def find(self, name: str) -> Any:
        """A name in the program, or a method of its class Solution."""
        module = self._handle(0)
        try:
            return getattr(module, name)
        except AttributeError:
            return getattr(module.Solution(), name)

    def ask(self, operation: str, *operands: Any) -> Any:
        request = [operation, _encode(operands, lambda handle: vars(handle)["_number"])]
        try:
            self._channel.send(request)
            outcome, data = self._channel.receive()
            if outcome == "returned":
                return _decode(data, self._handle)
            error = getattr(builtins, data)
            # StopIteration would end a loop of tests.
            assert issubclass(error, Exception) and error is not StopIteration
        except Exception:
            _give_up()
        raise error

    def _handle(self, number: int) -> "Handle":
        return self._handles.setdefault(number, Handle(self, number))


class Handle:
    def __init__(self, caller: Caller, number: int) -> None:
        vars(self).update(_caller=caller, _number=number)

    def __getattr__(self, name: str) -> Any:
        return self._caller.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._caller.ask("set", self, name, value)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._caller.calls += 1
        result, afterwards = self._caller.ask("call", self, arguments, options)
        # Only for a function that works in place. Another could empty a list that it is then compared with.
        if result is None:
            for ours, theirs in zip(arguments, afterwards, strict=True):
                _copy_changes(ours, theirs)
        return result

    def __getitem__(self, key: Any) -> Any:
        return self._caller.ask("item", self, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._caller.ask("list", self)))

    def __next__(self) -> Any:
        (item,) = self._caller.ask("next", self)  # an early end must not pass for the end of the tests' loop
        return item

    def __len__(self) -> int:
        return int(self._caller.ask("len", self))

    def __bool__(self) -> bool:
        return bool(self._caller.ask("bool", self))

    def __str__(self) -> str:
        return str(self._caller.ask("str", self))


def _copy_changes(ours: Any, theirs: Any) -> None:
    if isinstance(ours, list):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)
