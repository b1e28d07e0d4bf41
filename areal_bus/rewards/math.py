"""The math reward: 1 if the response's final answer equals the reference, by math-verify."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from sympy import Expr, Rational

from areal_bus.data.references import (
    MAX_ANSWER_CHARACTERS,
    ONLY_JOINS,
    boxes,
    last_boxes,
    references,
    require_a_plain_size,
)
from areal_bus.rewards.reasoning import after_reasoning

# It warns that its own time limits are off. They would turn a hang into a wrong answer; the pool's do not.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_DIGITS})(?:/\d+)?")
# GSM8K's marker, and not a Markdown heading such as "#### 2. Add them up" with more text below.
_MARKED = re.compile(rf"####[ \t]*((?:{_NUMBER.pattern})\.?[ \t]*$|\S.*(?=\s*\Z))", re.MULTILINE)
_LABELLED = re.compile(r"\banswer\**[ \t]*:\**\s*(\S.*)|<answer>\s*([^<]*)</answer>", re.IGNORECASE)
_DISPLAYED = re.compile(r"\\\[\s*\n(.*)\n\s*\\\]")
_VALUE = re.compile(rf"(?:{_NUMBER.pattern})(?:\^\{{?-?\d+\}}?| ?\\pi\b)?")
_UNIT_POWER = re.compile(r"(?<=[a-z])\^\{?[23]\}?")
_PARENTHETICAL = re.compile(r"\([^()]*[a-z]{2}[^()]*\)")
_EITHER = re.compile(r"\s*[^\W\d]+,? or(?: maybe| perhaps)? \$?")
_DECORATED_NUMBER = re.compile(
    rf"\s*(?:[a-z] *= *)?\\?({_NUMBER.pattern})(?: +[a-z]{{3,}}|\s*\\text\{{ *[a-z]{{3,}}\}})?\s*"
)
_CHOICE = re.compile(r"(?i:answer|option|choice)\W*(?:is\W+)?\b([A-J])\b(?! [a-z])")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_WORD = re.compile(r"\s*(?:\\text\w*\{)?\s*([^\W\d_]{4,}|(?i:yes|no|odd))\s*\}?\s*")
_OPENING_WORD = re.compile(r"\W*([^\W\d_]+)\W*[,.](?! or\b)")
_FORMATTING = re.compile(r"\\(?:left|right)(?![a-z])|\\[!,; ]|\$|(?<!\d)\s+|\s+(?!\d)")
_RATIONAL = re.compile(r"(?P<sign>-?)(?:(?P<whole>\d+(?:\.\d+)?)|\\frac\{(?P<above>\d+)\}\{(?P<below>\d+)\})")
_MOST_CANDIDATES = 2  # a first try and its correction


def math_reward(response: str, answer: Any, reasoning_opened: bool = False) -> float:
    if not (right := references(answer)):
        raise ValueError("the row has no reference answer")
    visible = after_reasoning(response, reasoning_opened)
    if visible is None:
        return 0.0
    return float(any(_is_right(_tidy(visible), _tidy(reference)) for reference in right))


def _tidy(text: str) -> str:
    return _THOUSANDS.sub(",", text.replace("\N{MINUS SIGN}", "-").replace("π", "\\pi "))


def _is_right(response: str, reference: str) -> bool:
    given = _final_answer(response, reference)
    if word := _WORD.fullmatch(reference):  # as a product of symbols, "listen" would equal "silent"
        return _names_the_word(given, response, word[1])
    if re.fullmatch("[A-J]", reference) and not boxes(response) and (chosen := _CHOICE.findall(response)):
        return set(chosen) == {reference} and not re.search(rf"\b{reference}\W+or\W+[A-J]\b", response)
    if given is not None:
        require_a_plain_size(given, "the response's final answer")
        ours, theirs = _rational(given), _rational(reference)
        if ours is not None and theirs is not None and not 0 < abs(ours - theirs) < 1e-5:
            return ours == theirs  # nearer than that, math-verify's rounding decides
        if not given or _normalised(given) == _normalised(reference):
            return bool(given)
    if not (expected := _parse_latex(reference)):
        raise ValueError(f"the reference answer {reference!r} is not mathematics that math-verify can read")
    ending = response[-MAX_ANSWER_CHARACTERS:]
    found = parse(ending, parsing_timeout=None) if given is None else _parse_latex(given)
    if found and "%" not in f"{given}{reference}" and _differ_in_value(expected[0], found[0]):
        return False
    return bool(verify(expected, found, timeout_seconds=None, raise_on_error=True))


def _normalised(latex: str) -> str:
    return _FORMATTING.sub("", re.sub(r"\\[dt]frac", r"\\frac", latex))


def _rational(latex: str) -> Fraction | None:
    """Most answers are plain numbers or fractions, which need no LaTeX parser."""
    found = _RATIONAL.fullmatch(_normalised(latex))
    if not found or not int(found["below"] or 1):
        return None
    return Fraction(found["sign"] + (found["whole"] or found["above"])) / int(found["below"] or 1)


def _differ_in_value(expected: Any, found: Any) -> bool:
    """Evaluate both at one point. That rejects most wrong answers far sooner than simplifying them."""
    if any(not isinstance(side, Expr) or side.is_Matrix or side.is_Symbol for side in (expected, found)):
        return False
    symbols = sorted(expected.free_symbols | found.free_symbols, key=str)
    if len({str(symbol).lower() for symbol in symbols}) < len(symbols):
        return False
    point = {symbol: Rational(13 + 6 * index, 7) for index, symbol in enumerate(symbols)}
    try:
        ours, theirs = (complex(side.evalf(subs=point)) for side in (expected, found))
    except (TypeError, ValueError, ArithmeticError):
        return False
    return abs(ours - theirs) > 1e-3 * max(abs(ours), abs(theirs), 1)


def _final_answer(response: str, reference: str) -> str | None:
    """Empty if the response gives no answer, or several. None if math-verify must search for it."""
    if found := boxes(response):
        return _boxed_answer(response, found, reference)
    stated = _stated(response)
    if len(set(stated)) > _MOST_CANDIDATES:
        return ""
    line = stated[-1].strip().rstrip(".").strip("*` ") if stated else None
    if not _NUMBER.fullmatch(reference):
        return line if line and not re.search(r"(?<!\\)\b[a-z]{2,} [a-z]{2,}|^\\\[$|^\$\$$", line) else None
    if line and "\\" in line and not re.search(r"(?<![\\{])\b[A-Za-z]{3,}", line):
        return re.sub(r"\\[][()]", "", line)
    line = _PARENTHETICAL.sub("", line or "").rpartition("=")[2]
    if _NUMBER.search(line):
        if re.match(r"(?:After|If|Since|With|When|Because|At|In|For|Given)\b", line):
            return _one_number(line, first=False)  # such a clause has numbers of its own
        return _one_number(line, first=True)
    return _one_number(response, first=False)


def _stated(response: str) -> list[str]:
    response = _DISPLAYED.sub(r"\\[\1\\]", response)
    return _MARKED.findall(response) or ["".join(groups) for groups in _LABELLED.findall(response)]


def _boxed_answer(response: str, found: list[tuple[str, int, int]], reference: str) -> str:
    if _NUMBER.fullmatch(reference):
        found = [(_bare_number(content), start, end) for content, start, end in found]
    distinct = last_boxes(response, found)
    if "," in _NUMBER.sub("", reference):
        return ", ".join(distinct)
    contents = {"".join(content.split()) for content, _, _ in found}
    return "" if len(distinct) > 1 or len(contents) > _MOST_CANDIDATES else distinct[0]


def _bare_number(content: str) -> str:
    number = _DECORATED_NUMBER.fullmatch(content)
    return number[1].replace("$", "") if number else content


def _one_number(text: str, first: bool) -> str:
    """Its first or last number, unless that is one of a list."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _UNIT_POWER.sub("", text))
    numbers = list(_VALUE.finditer(text))
    pair = numbers[:2] if first else numbers[-2:]
    if len(pair) == 2 and pair[0][0] != pair[1][0]:
        between = text[pair[0].end() : pair[1].start()]
        is_a_list = (
            ONLY_JOINS.fullmatch(between) and between.strip() not in ("-", "*", "/") and "=" not in between
        )
        noun = between.split()[0].rstrip(",") if _EITHER.fullmatch(between) else None
        if is_a_list or (noun and text[pair[1].end() :].lstrip().startswith(noun)):
            return ""
    value = numbers[0 if first else -1][0].replace("$", "") if numbers else ""
    return re.sub(r"\^(-?\d+)", r"^{\1}", value)


def _names_the_word(given: str | None, response: str, word: str) -> bool:
    if given is None and (opening := _OPENING_WORD.match("".join(_stated(response)[-1:]))):
        given = opening[1]
    words = re.findall(r"(?<![\\\w])[^\W\d_]+", (response if given is None else given).casefold())
    return words[-1:] == [word.casefold()] and words[-2:-1] not in (["or"], ["not"])


@lru_cache(maxsize=4096)
def _parse_latex(text: str) -> list[Any]:
    if _NUMBER.fullmatch(text):
        text = text.replace(",", "")
    bare = re.sub(r"(?<!\\)\$", "", text)
    return list(parse(f"\\boxed{{{bare}}}", parsing_timeout=None))
