"""The code reward: 1 if the response's program passes every test.

The program never shares a process with what it must print or return, and only evidence of success scores.
"""

import math
import re
import textwrap

from areal_bus.data.code_tests import CodeTests
from areal_bus.rewards.reasoning import after_reasoning
from areal_bus.sandbox.client import Sandbox

_BLOCK = re.compile(
    r"^[ \t]*```[ \t]*([\w+]*)[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_READS_INPUT = re.compile(r"^[^#\n]*(?:\binput\s*\(|stdin|open\(0|read\(0)", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)
_MOST_HELPER_BLOCKS = 8
_DECIMAL = re.compile(r"-?\d+\.\d+")
# Problems that ask for a function assume these imports, as the sites that they come from do.
_USUAL_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from collections import Counter, defaultdict, deque
from functools import cache, lru_cache
from typing import *
"""


def code_reward(response: str, tests: CodeTests, sandbox: Sandbox, reasoning_opened: bool = False) -> float:
    visible = after_reasoning(response, reasoning_opened)
    if not visible or visible.isspace():
        return 0.0
    program = extract_program(visible, tests)
    if tests.kind == "stdio":
        for given, expected in zip(tests.inputs, tests.outputs, strict=True):
            outcome = sandbox.run(textwrap.dedent(program), given)
            if not outcome.succeeded or not same_output(outcome.output, expected):
                return 0.0
        return 1.0
    if tests.kind == "calls":
        checks = {"function": tests.names[0], "inputs": tests.inputs, "outputs": tests.outputs}
        return float(sandbox.check([_USUAL_IMPORTS, textwrap.dedent(program)], checks))
    is_only_a_body = tests.prelude and program.lstrip("\n")[:1].isspace() and not _defines(program, tests)
    sources = [f"{tests.prelude}\n{program}"] if is_only_a_body else [tests.prelude, textwrap.dedent(program)]
    sources.insert(0, _USUAL_IMPORTS)
    return float(
        sandbox.check(sources, {"prelude": tests.prelude, "script": tests.script, "names": tests.names})
    )


def python_blocks(text: str) -> list[str]:
    text = re.sub(r"(?m)^([ \t]*)(?:`{4,}|~{3,})(?=\w*[ \t]*$)", r"\1```", text.replace("\r\n", "\n"))
    text = re.sub(r"(?<=[^\s`])[ \t]*(```py)", r"\n\1", text)
    blocks = _BLOCK.findall(text)
    return [code for name, code in blocks if name.lower().startswith("py")] or [
        code for name, code in blocks if not name
    ]


def extract_program(text: str, tests: CodeTests) -> str:
    """The last block that looks like the solution, after any earlier ones that define what it lacks.

    A later block may only show its use, or its output.
    """
    blocks = python_blocks(text) or [text]
    likely = [
        index
        for index, block in enumerate(blocks)
        if (_READS_INPUT.search(block) if tests.kind == "stdio" else _defines(block, tests))
    ]
    index = likely[-1] if likely else len(blocks) - 1
    program = blocks[index]
    for earlier in reversed(blocks[max(index - _MOST_HELPER_BLOCKS, 0) : index]):
        offered = set(_DEFINITION.findall(earlier)) - set(_DEFINITION.findall(program))
        if offered & set(re.findall(r"\w+", program)):
            program = f"{earlier}\n{program}"
    return program


def same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. Decimals may differ by one part in a million."""
    ours, theirs = (
        [line.split() for line in text.splitlines() if line.strip()] for text in (printed, expected)
    )
    return ours == theirs or (
        list(map(len, ours)) == list(map(len, theirs))
        and all(
            _same_word(*pair) for lines in zip(ours, theirs, strict=True) for pair in zip(*lines, strict=True)
        )
    )


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected or not _DECIMAL.fullmatch(expected):
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False


def _defines(program: str, tests: CodeTests) -> bool:
    return any(re.search(rf"\b(def|class)\s+{re.escape(name)}\b", program) for name in tests.names)
