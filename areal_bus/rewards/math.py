"""The math reward: 1 if the response's final answer equals the reference, by math-verify."""

import logging
import re
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from areal_bus.rewards.reference import final_answer

# It warns that its own time limits are off. They would turn a hang into a wrong answer; the pool's do not.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_DIGITS})(?:/\d+)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_MARKED_LINE = re.compile(r"####[ \t]*(\$?-?[\d.].*)")


def math_reward(response: str, answer: Any, **_: Any) -> float:
    reference = final_answer(answer)
    reference = _last_box(reference) or reference
    expected = _parse_latex(reference)
    if not expected:
        raise ValueError(f"the reference answer {reference!r} is not mathematics that math-verify can read")
    return float(verify(expected, _given(response, reference), timeout_seconds=None))


def _given(response: str, reference: str) -> list[Any]:
    boxed = _last_box(response)
    if boxed and not _has_several_parts(reference):
        return _parse_latex(boxed)
    if boxed or not _NUMBER.fullmatch(reference):
        return list(parse(response, parsing_timeout=None))
    if marked := _MARKED_LINE.findall(response):
        numbers = _NUMBER.findall(marked[-1])[:1]
    else:
        numbers = _NUMBER.findall(re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", response))[-1:]
    return _parse_latex(numbers[0]) if numbers else []


def _has_several_parts(reference: str) -> bool:
    """Such an answer may be given in several boxes, which math-verify joins."""
    return "," in _NUMBER.sub("", reference)


@lru_cache(maxsize=4096)
def _parse_latex(text: str) -> list[Any]:
    if _NUMBER.fullmatch(text):
        text = text.replace(",", "")
    bare = re.sub(r"(?<!\\)\$", "", text)
    return list(parse(f"\\boxed{{{bare}}}", parsing_timeout=None))


def _last_box(text: str) -> str | None:
    """The contents of the last box that is closed and not empty."""
    end = len(text)
    for opening in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, opening.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[opening.end() : brace.start()]
        end = opening.start()  # an earlier box cannot close inside one that never does
    return None
