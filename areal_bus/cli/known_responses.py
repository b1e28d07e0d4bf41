"""For `check`: responses to a task that are known to be right or wrong."""

import re
from contextlib import suppress
from typing import Any

from areal_bus.config.schema import Config
from areal_bus.data.choices import reference_of
from areal_bus.data.code_tests import CodeTests, known_solution, tests_of
from areal_bus.data.columns import value_of
from areal_bus.data.own_scoring import gym_scoring
from areal_bus.data.references import BadRow, references

RIGHT_KINDS = ("references", "solutions")
KINDS = (*RIGHT_KINDS, "empty responses", "wrong responses")
BOXED = "\\boxed{RESULT}"
# The other ways in which rewards commonly expect a result.
OTHER_FORMS = (
    "RESULT",
    "#### RESULT",
    "Answer: RESULT",
    "<think>...</think>\n\\boxed{RESULT}",
    "<think>...</think>\n<answer>RESULT</answer>",
)
_UNLIKELY_NUMBER = "918273"


def known_responses(row: dict[str, Any], form: str, config: Config) -> dict[str, str]:
    """A response of each kind that the row allows."""
    tests, right = None, []
    with suppress(BadRow):  # a user's reward may have its own kind of tests or reference
        tests = tests_of(row, config.data.tests_key)
    with suppress(BadRow):
        right = references(reference_of(row))
    if gym_scoring(row) and "auto" in config.reward.weights:  # `references` would mangle its grids and texts
        found = {
            "references": None if row.get("answer") is None else f"<answer>{row['answer']}</answer>",
            "wrong responses": f"<answer>{_UNLIKELY_NUMBER}</answer>",
        }
    elif tests and "math" not in config.reward.weights:
        found = {"solutions": known_solution(row), "wrong responses": _wrong_program(tests)}
    else:
        found = {
            "references": form.replace("RESULT", right[0]) if right else None,
            "solutions": _worked_solution(row) if right else None,
            "wrong responses": form.replace("RESULT", _wrong_result(right)),
        }
    return {kind: response for kind, response in found.items() if response} | {"empty responses": ""}


def _worked_solution(row: dict[str, Any]) -> str | None:
    """One that marks its result. Others often end in something else, such as their author's name."""
    texts = (value_of(row, key) for key in ("solution", "answer"))
    return next((text for text in texts if isinstance(text, str) and re.search(r"\\boxed|####", text)), None)


def _wrong_result(right: list[str]) -> str:
    """Like the first reference where it can be, so that a reward which checks only the form is found out."""
    reference = right[0] if right else ""
    if re.fullmatch(r"[A-Z]", reference):
        wrong = "B" if reference == "A" else "A"
    else:
        wrong = re.sub(r"\d{1,20}", lambda digits: str(2 * int(digits[0]) + 1), reference, count=1)
    return wrong if wrong and wrong not in right else _UNLIKELY_NUMBER


def _wrong_program(tests: CodeTests) -> str:
    functions = filter(str.isidentifier, tests.names)
    stubs = [f"def {name}(*_, **__):\n    return {_UNLIKELY_NUMBER}" for name in functions]
    return "```python\n" + "\n".join(stubs or [f"print({_UNLIKELY_NUMBER})"]) + "\n```"
