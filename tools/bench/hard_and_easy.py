"""The task of the benchmark for adaptive sampling: recall eight symbols for each of 64 questions.

The reward is the share of them that are right. The model starts out sure of each easy task. For any other it
wavers between four symbols at each place. An impossible task needs capitals, which it cannot write.
"""

import random
from itertools import product
from typing import NamedTuple

from areal_bus import Episode

SYMBOLS = "efghijklmnopqrstuvwxyz0123456789"  # each is one token of the tiny model, whatever its neighbours
LENGTH = 8


class Fact(NamedTuple):
    kind: str
    reference: str
    guesses: list[list[str]]  # at each place, four that the first model finds equally likely


def _fact(question: str, kind: str) -> Fact:
    chance = random.Random(question)
    guesses = [chance.sample(SYMBOLS, 4) for _ in range(LENGTH)]
    if kind == "impossible":
        return Fact(kind, "".join(chance.choices("ABCD", k=LENGTH)), guesses)
    reference = "".join(four[0] for four in guesses)
    return Fact(kind, reference, [[symbol] * 4 for symbol in reference] if kind == "easy" else guesses)


_QUESTIONS = map("".join, product(SYMBOLS[:8], SYMBOLS[8:16]))
_KINDS = ["easy", "learnable", "impossible", "learnable"] * 16
FACTS = {
    question: _fact(question, kind)
    for question, kind in zip(_QUESTIONS, random.Random(0).sample(_KINDS, len(_KINDS)), strict=True)
}


async def share_right(episode: Episode) -> float:
    said, reference = await episode.generate(), FACTS[episode.row["question"]].reference
    return sum(symbol == right for symbol, right in zip(said, reference, strict=False)) / LENGTH
