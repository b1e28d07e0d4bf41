"""Reading a judge's score.

The line that it is asked for carries a code that the answer cannot know, so that line is always believed.
Many judges use a form of their own instead. Such a score counts unless the judge may have copied it.
"""

import json
import re
import unicodedata
from typing import NamedTuple

from areal_bus.data.references import BadRow
from areal_bus.rewards.reasoning import split_off_reasoning

_DIGITS = r"(?:\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_MARKUP = r"[ \t*_`]{0,9}"
_COLON = rf"{_MARKUP}[:\uff1a]"
_PLAIN_LABEL = rf"(?im)(?:^|(?<=[.!] ))[ \t*_`#]{{0,9}}(?:(?:final|overall|total) )?(?:score|rating){_COLON}"
_VALUE = re.compile(
    rf"(?i)[\s*_`\[<]{{0,9}}(?>(?P<score>[-+]?{_DIGITS}))[*_`\]>]{{0,9}}(?: points?)?"
    rf"(?: ?\(?(?:/|out of) ?(?>(?P<of>{_DIGITS}))\)?)?[*_`\]>]{{0,9}}(?P<rest>.*)"
)
_NOTHING_MORE = re.compile(r"[\s*_`.]*")
# What makes the number part of another, or one of several: 1e1, 7,5, 70%, 7-8, 0 (worst) to 10, 4 out of five
_GOES_ON = re.compile(
    r"(?i)\w|\.\d| ?(%|percent|\(?(/|out of))|( \(\w+\))? ?([-\u2013~+*=,:]|or|to|and|of) ?\d"
)
_COPIED = "has a score without the code that it was asked for, and may be quoting the answer"


class _Found(NamedTuple):
    value: re.Match[str] | None
    explanation: str
    is_coded: bool = False


def read_verdict(reply: str, code: str, response: str, scale: tuple[float, float]) -> tuple[float, str]:
    """The reward from 0 to 1, and the judge's explanation. BadRow if it gave no score on the scale."""
    reasoning, text = split_off_reasoning(reply)  # a score in its reasoning is only a draft
    value, explanation, is_coded = (
        _after_the_last(rf"(?i){_MARKUP}score[- ]{code}{_COLON}", text, is_coded=True)
        or _in_json(text, code, response)
        or _after_the_last(_PLAIN_LABEL, text, is_coded=False)
        or _Found(_lone_number(text), "")
    )
    if not value:
        raise BadRow("has no line with one score, as it was asked for")
    score, (low, high) = float(value["score"]), scale
    if not is_coded and _holds_the_verdict(response, score):
        raise BadRow(_COPIED)
    if not low <= score <= high or (value["of"] and float(value["of"]) != high):
        raise BadRow(f"has a score that is not on reward.judge.scale, from {low:g} to {high:g}")
    return (score - low) / (high - low), explanation.strip() or reasoning.strip()


def _after_the_last(label: str, text: str, is_coded: bool) -> _Found | None:
    if not (labels := list(re.finditer(label, text))):
        return None
    value, before = _VALUE.match(text, labels[-1].end()), text[: labels[-1].start()]
    if value and _NOTHING_MORE.fullmatch(value["rest"]):
        return _Found(value, before + text[value.end() + 1 :], is_coded)
    # Words may follow a score on the label's own line. On the next, the number may be that of a list's item.
    if not value or "\n" in value[0] or _GOES_ON.match(value["rest"]):
        return _Found(None, "")
    return _Found(value, before + text[value.start("rest") :].lstrip(" .,;-"), is_coded)


def _in_json(text: str, code: str, response: str) -> _Found | None:
    text = text.strip().strip("`").removeprefix("json").strip()
    try:
        fields = {key.lower(): item for key, item in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        return None
    if not (key := next((key for key in (f"score-{code}", "score", "rating") if key in fields), None)):
        return None
    if text in response:  # where escapes may hide the word and the number
        raise BadRow(_COPIED)
    value = _lone_number(str(fields.pop(key)))
    return _Found(value, "\n".join(item for item in fields.values() if isinstance(item, str)), code in key)


def _lone_number(text: str) -> re.Match[str] | None:
    value = _VALUE.fullmatch(text.strip())
    return value if value and _NOTHING_MORE.fullmatch(value["rest"]) else None


def _holds_the_verdict(response: str, score: float) -> bool:
    """Whether it has this number alone on a line, or has both this number and a word for a score."""
    plain = unicodedata.normalize("NFKD", response)
    text = "".join(char for char in plain if unicodedata.category(char) not in ("Cf", "Mn"))
    if re.search(r"(?i)(?<![a-z])rating", text) or "score" in "".join(filter(str.isalpha, text)).casefold():
        numbers = re.findall(_DIGITS, text)
    else:
        numbers = [value["score"] for value in map(_lone_number, text.splitlines()) if value]
    return any(abs(float(number)) == abs(score) for number in numbers)
