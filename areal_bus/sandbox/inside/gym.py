"""Calling a scorer of reasoning-gym. Importing this takes a second, so a launcher does it for all its forks.

Some scorers run the answer as Python. The sandbox protects the machine from that, but not the score: such an
answer could print a 1, or read the reference. So here those scorers get only literals and formulas.
"""

import ast
import functools
import importlib
import json
import os
import re
from typing import Any

import reasoning_gym

_CALL_EVAL = (
    "algorithmic.binary_matrix",
    "algorithmic.spiral_matrix",
    "algorithmic.string_insertion",
    "games.n_queens",
)
_FORMULA = re.compile(
    r"(?:[\s()+*/^,-]|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
    r"|(?:[A-Za-z]|a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|[Aa]bs|Rational)\b(?<!\.[A-Za-z]))*+",
    re.ASCII,
)
_ARITHMETIC = re.compile(r"[\s\d()+*/-]*", re.ASCII)  # with letters, x/x is a 1 that uses up no number
_GIVEN_TO_SYMPY = {
    "countdown": _ARITHMETIC,
    "puzzle24": _ARITHMETIC,
    "intermediate_integration": _FORMULA,
    "polynomial_multiplication": _FORMULA,
    "simple_integration": _FORMULA,
}

for module in _CALL_EVAL:
    vars(importlib.import_module(f"reasoning_gym.{module}"))["eval"] = ast.literal_eval


@functools.cache
def scorer(name: str, options_json: str) -> Any:
    return reasoning_gym.create_dataset(name, size=1, seed=0, **json.loads(options_json)).score_answer


def run(job: dict[str, Any]) -> None:
    report = os.dup(1)
    os.dup2(2, 1)  # some scorers print
    os.write(report, str(_score(job["gym"], job["options_json"], job["entry"], job["answer"])).encode())


def _score(name: str, options_json: str, entry: dict[str, Any], answer: str) -> float:
    if name in _GIVEN_TO_SYMPY and not _GIVEN_TO_SYMPY[name].fullmatch(answer):
        return 0.0
    if name == "game_of_life_halting":  # its scorer compares bool(text), which gives any answer 1
        return float(answer.lower() == entry["answer"].lower())
    if name in ("arc_agi", "rearc"):  # these compare with tuples, which JSON has made lists
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    try:
        return float(scorer(name, options_json)(answer, entry))
    except Exception:
        return 0.0
