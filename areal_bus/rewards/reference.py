"""Reading a data set's reference answer. Apart from the grader, which is slow to import."""

import math
import re
from decimal import Decimal

MAX_ANSWER_CHARACTERS = 2000
MAX_ANSWER_DEPTH = 32
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_BRACE = re.compile(r"\\.|[{}]")
_EXPONENT = re.compile(r"-?\d+(\.\d+)?(E[-+]?|e[-+])\d{1,3}")


class BadRow(ValueError):
    """The message says what is wrong with the row. Whoever catches it says where."""


def references(answer: object) -> list[str]:
    """The right answers, without a worked solution around them. Empty if there is none."""
    if isinstance(answer, list):
        return [found for each in answer if not isinstance(each, list) for found in references(each)]
    if isinstance(answer, bool):
        return [str(answer)]
    if isinstance(answer, int | float):
        answer = repr(answer).removesuffix(".0") if isinstance(answer, int) or math.isfinite(answer) else ""
    if not isinstance(answer, str):
        return []
    if answer.isdigit() and len(answer) < MAX_ANSWER_CHARACTERS:
        return [answer]
    final = answer.rpartition("####")[2].strip()
    if found := boxes(final):
        final = found[-1][0].strip()
    if _EXPONENT.fullmatch(final):  # LaTeX would read the e of 1e-05 as Euler's number
        final = format(Decimal(final), "f")
    require_a_plain_size(final, "the reference answer")
    return [final] if final else []


def require_a_plain_size(answer: str, what: str) -> None:
    """Parsing takes time that grows fast with length and nesting."""
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise BadRow(f"{what} is longer than the limit of {MAX_ANSWER_CHARACTERS} characters.")
    depth = 0
    for bracket in re.findall(r"[][(){}]", answer):
        depth += 1 if bracket in "[({" else -1
        if depth > MAX_ANSWER_DEPTH:
            raise BadRow(f"{what} is nested deeper than the limit of {MAX_ANSWER_DEPTH} levels.")


def boxes(text: str) -> list[tuple[str, int, int]]:
    """The contents, start and end of each innermost box that is closed and not empty."""
    found, end = [], len(text)
    for opening in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append((text[opening.end() : brace.start()], opening.start(), brace.end()))
                break
        end = opening.start()
    return found[::-1]
