"""What this folder's agents share. Each file holds a library's other common ways of calling a model."""

import json
import sys
from contextlib import redirect_stdout

from pydantic import BaseModel

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081, "rivets": 5846}
QUESTION = "How many bolts and nuts are in stock?"


class Total(BaseModel):
    total: int


def count_stock(item: str) -> int:
    """Look up how many of an item are in stock.

    Args:
        item: The item's name.
    """
    return STOCK[item]


def run(modes):
    """Run those that the row names, one after the other, and print what each returns."""
    with redirect_stdout(sys.stderr):  # smolagents shows a stream there, whatever its level of logging
        outputs = {name: modes[name]() for name in json.load(sys.stdin)["modes"]}
    print(json.dumps(outputs))
