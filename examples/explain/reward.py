"""A reward that says why. Use it as reward.function=examples/explain/reward.py:quantity."""

import re

QUANTITY = re.compile(r"(\d[\d,]*(?:\.\d+)?) *([a-z]*)")


def quantity(response, answer, unit, **row):
    number, word = (QUANTITY.findall(response.lower()) or [("", "")])[-1]
    right_number = bool(number) and float(number.replace(",", "")) == float(answer)
    return {
        "score": right_number * (1.0 if word == unit else 0.5),
        "right_number": right_number,
        "right_unit": word == unit,
        "reason": f"It ends with '{number} {word}', and the reference is '{answer} {unit}'.",
    }
