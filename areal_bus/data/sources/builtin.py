"""Generated tasks, each with `/train` and `/test`.

`builtin:word_problems` are one-step word problems, and no calculation is in both splits. For
`builtin:pictures`, see pictures.py.
"""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import xxhash

from areal_bus.data.pictures import pictures
from areal_bus.errors import UserError

SIZES = {"train": 2000, "test": 128}
_NAMES = ("Amara", "Bo", "Carmen", "Dmitri", "Esi", "Farid", "Greta", "Hiro", "Imani", "Jonas", "Mei", "Noor")
_THINGS = ("pencils", "oranges", "stickers", "buttons", "cookies", "beads", "balloons", "tickets")
_QUESTIONS = {
    "+": "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
    "-": "{name} has {a} {things} and loses {b}. How many {things} are left?",
    "*": "What is {a} times {b}?",
}


def rows(name: str, held_out: bool) -> Iterator[dict[str, Any]]:
    tasks = {"word_problems": word_problems, "pictures": pictures}
    splits = {f"{task}/{split}": partial(make, split) for task, make in tasks.items() for split in SIZES}
    if name not in splits:
        known = ", ".join(f"builtin:{split}" for split in splits)
        raise UserError(f"builtin:{name}: no such built-in data. There are {known}.")
    return splits[name]()


def word_problems(split: str) -> Iterator[dict[str, Any]]:
    rng = random.Random(f"word problems/{split}")
    made = 0
    while made < SIZES[split]:
        operation, b = rng.choice("+-*"), rng.randint(2, 9)
        a = rng.randint(2, 12 if operation == "*" else 20) + (b if operation == "-" else 0)
        if _split_of(operation, a, b) == split:
            made += 1
            words = {"name": rng.choice(_NAMES), "things": rng.choice(_THINGS)}
            answer = {"+": a + b, "-": a - b, "*": a * b}[operation]
            yield {"question": _QUESTIONS[operation].format(a=a, b=b, **words), "answer": str(answer)}


def _split_of(operation: str, a: int, b: int) -> str:
    calculation = f"{operation}{min(a, b)},{max(a, b)}"  # sorted, so that 3 * 4 and 4 * 3 share a split
    return "test" if xxhash.xxh32_intdigest(calculation.encode()) % 5 == 0 else "train"
