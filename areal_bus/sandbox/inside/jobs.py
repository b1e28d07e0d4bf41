"""The three things that a confined process does: run a program, serve one to its tests, or be those tests.

File 3 holds the job. Files 4 and 5 join a served program to its tests, and the tests report on file 6.
"""

import ast
import atexit
import json
import math
import os
import resource
import sys
import threading
import traceback
import types
import warnings
from typing import Any

from .remote import Caller, serve

PASSED = b"passed"
for _name in ("bisect", "collections", "copy", "functools", "heapq", "itertools", "random", "re", "string"):
    __import__(_name)  # once here, and not in every fork


def run() -> int:
    with open(3, encoding="utf-8") as file:
        job = json.load(file)
    _patch_for_contest_programs()
    if "checks" in job:
        return _check(job["checks"])
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    if "sources" in job:
        module = _new_module("solution")
        for source in job["sources"]:
            exec(source, vars(module))
        serve(module)
        return 0
    return _run_as_main(job["program"], job["as_a_tool"])


def _patch_for_contest_programs() -> None:
    """They call setrlimit or start a thread to get a deep stack. They have one already, so fake both."""
    warnings.simplefilter("ignore")
    sys.argv = ["solution.py"]
    sys.set_int_max_str_digits(0)
    replacements: dict[tuple[Any, str], Any] = {
        (resource, "setrlimit"): lambda *_: None,
        (threading.Thread, "start"): lambda thread: thread.run(),
        (threading.Thread, "join"): lambda *_, **__: None,
    }
    for (owner, name), replacement in replacements.items():
        setattr(owner, name, replacement)


def _new_module(name: str) -> types.ModuleType:
    sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]


def _run_as_main(source: str, as_a_tool: bool) -> int:
    module, status = _new_module("__main__"), 0
    try:
        tree = ast.parse(source, "<program>")
        last = tree.body.pop() if as_a_tool and tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "<program>", "exec"), vars(module))
        if last:  # shown as at a prompt, which is what models expect of a tool
            exec(compile(ast.Interactive([last]), "<program>", "single"), vars(module))
    except SystemExit as request:
        status = int(request.code not in (None, 0))
    except BaseException as error:
        status = 1
        sys.stdout.flush()
        os.write(2, "".join(traceback.format_exception_only(error)).encode(errors="replace"))
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        if stream and not getattr(stream, "closed", False):
            stream.flush()
    return status


def _check(checks: dict[str, Any]) -> int:
    program = Caller()
    if "script" in checks:
        scope = vars(_new_module("__main__"))
        exec(checks["prelude"], scope)  # its helpers are ours, whatever the program does to its own copies
        scope |= {name: program.find(name) for name in checks["names"]}
        exec(checks["script"], scope)
    else:
        results = [program.find(checks["function"])(*arguments) for arguments in checks["inputs"]]
        # For many of its problems, APPS wraps every result in a list.
        wrapped = [[result] for result in results]
        assert _alike(results, checks["outputs"]) or _alike(wrapped, checks["outputs"])
    assert program.calls
    os.write(6, PASSED)
    return 0


def _alike(result: Any, expected: Any) -> bool:
    """Equality, ignoring what JSON loses: a tuple matches a list, and keys are compared as text."""
    if isinstance(expected, list):
        same_length = isinstance(result, list | tuple) and len(result) == len(expected)
        return same_length and all(map(_alike, result, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict):
            return False
        named = {str(key): value for key, value in result.items()}
        return named.keys() == expected.keys() and all(_alike(named[key], expected[key]) for key in named)
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=1e-6, abs_tol=1e-6)
    return bool(result == expected)
