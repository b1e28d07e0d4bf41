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
# GSM8K's marker, and not a Markdown heading such as "#### 2. Add them up" with more text below.
_MARKED_LINE = re.compile(rf"####[ \t]*({_NUMBER.pattern})(?:\.?[ \t]*$|.*\s*\Z)", re.MULTILINE)
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_WORD = re.compile(r"\s*(?:\\text\w*\{)?\s*([^\W\d_]{4,})\s*\}?\s*")


def math_reward(response: str, answer: Any, **_: Any) -> float:
    response, reference = _tidy(response), _tidy(final_answer(answer))
    reference = _last_box(reference) or reference
    if word := _WORD.fullmatch(reference):  # as a product of symbols, "listen" would equal "silent"
        words = re.findall(r"(?<![\\\w])[^\W\d_]+", _last_box(response) or response)
        return float(bool(words) and words[-1].casefold() == word[1].casefold())
    expected = _parse_latex(reference)
    if not expected:
        raise ValueError(f"the reference answer {reference!r} is not mathematics that math-verify can read")
    return float(verify(expected, _given(response, reference), timeout_seconds=None, raise_on_error=True))


def _tidy(text: str) -> str:
    return _THOUSANDS.sub(",", text.replace("\N{MINUS SIGN}", "-"))


def _given(response: str, reference: str) -> list[Any]:
    boxed = _last_box(response)
    if boxed and not _has_several_parts(reference):
        return _parse_latex(boxed)
    if boxed or not _NUMBER.fullmatch(reference):
        return list(parse(response, parsing_timeout=None))
    plain = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", response)
    numbers = _MARKED_LINE.findall(plain) or _NUMBER.findall(plain)
    return _parse_latex(numbers[-1]) if numbers else []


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
