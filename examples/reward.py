"""The tutorial's reward. Use it as reward.function=examples/reward.py:number_and_unit."""

import re

QUANTITY = re.compile(r"(\d[\d,]*(?:\.\d+)?) *([a-z]*)")


def number_and_unit(response, answer, unit, **row):
    """Score the last number in the response, and the word that follows it."""
    quantities = QUANTITY.findall(response.lower())
    if not quantities:
        return 0.0
    number, word = quantities[-1]
    if float(number.replace(",", "")) != float(answer):
        return 0.1
    return 1.0 if word == unit else 0.5
