"""Reading a data set's reference answer. This is separate from the grader, which is slow to import."""

import math
import re
from decimal import Decimal
from itertools import pairwise

MAX_ANSWER_CHARACTERS = 2000
MAX_ANSWER_DEPTH = 32
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_BRACE = re.compile(r"\\.|[{}]")
ONLY_JOINS = re.compile(
    r"(?:[\s,;/$*-]|\\[][(),; ]|\\q?quad|\\text|[{}]|or|and|maybe|perhaps|possibly|[a-z](?:_\d)? *=)*+",
    re.IGNORECASE,
)
_WIDE_TO_ASCII = {ord(plain) + 0xFEE0: plain for plain in "0123456789.,-"} | {ord("\N{MINUS SIGN}"): "-"}
_WRITTEN_NUMBER = re.compile(
    r"(?P<before>-)?(?:"
    r"(?P<european>[1-9]\d{0,2}(?:[.\xa0\u202f]\d{3})+,\d+)|"
    r"(?P<usual>(?:[1-9]\d{0,2}(?:[,\xa0\u202f]\d{3})+|\d+)(?:\.\d+)?(?:(?:E[-+]?|e[-+])\d{1,3})?)"
    r")(?(before)|(?P<after>-)?)"
)


class BadRow(ValueError):
    """The message says what is wrong with the row. The caller adds the file and line."""


def references(answer: object) -> list[str]:
    """The right answers, without a worked solution around them. Empty if there is none."""
    if isinstance(answer, list):
        return [found for item in answer if not isinstance(item, list) for found in references(item)]
    if isinstance(answer, bool):
        return [str(answer)]
    if isinstance(answer, int | float):
        answer = repr(answer).removesuffix(".0") if isinstance(answer, int) or math.isfinite(answer) else ""
    if not isinstance(answer, str):
        return []
    if answer.isascii() and answer.isdigit() and len(answer) < MAX_ANSWER_CHARACTERS:
        return [answer]
    final = answer.rpartition("####")[2].strip()
    if found := boxes(final):
        final = ", ".join(last_boxes(final, found))
    final = _plain_number(final.removesuffix(".")) if not final.endswith(("..", "right.")) else final
    require_a_plain_size(final, "the reference answer")
    return [final] if final else []


def _plain_number(text: str) -> str:
    """A number as people and spreadsheets write it, in one spelling. Anything else stays as it is."""
    if len(text) > 64 or not (found := _WRITTEN_NUMBER.fullmatch(text.translate(_WIDE_TO_ASCII))):
        return text
    if found["european"]:
        digits = re.sub(r"[.\s]", "", found["european"]).replace(",", ".")
    else:
        digits = re.sub(r"[,\s]", "", found["usual"])
    digits = format(Decimal(digits), "f") if "e" in digits.lower() else digits  # LaTeX's e is Euler's number
    return ("-" if found["before"] or found["after"] else "") + re.sub(r"\.0+$", "", digits)


def require_a_plain_size(answer: str, what: str) -> None:
    """Refuse a long or deeply nested expression, which would take too long to parse."""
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


def last_boxes(text: str, found: list[tuple[str, int, int]]) -> list[str]:
    """The distinct contents of the last box, and of those joined to it by only punctuation or "or"."""
    contents = [found[-1][0]]
    for (_, start, _), (content, _, end) in pairwise(reversed(found)):
        if not ONLY_JOINS.fullmatch(text, end, start):
            break
        contents.append(content)
    return list(dict.fromkeys(content.strip() for content in reversed(contents)))
