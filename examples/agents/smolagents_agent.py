"""A tool-calling agent of smolagents, over Chat Completions."""

import json
import sys

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081}


@tool
def count_stock(item: str) -> int:
    """Look up how many of an item are in stock.

    Args:
        item: The item's name.
    """
    return STOCK.get(item, 0)


# Its log would go to stdout, which is what is graded.
agent = ToolCallingAgent([count_stock], OpenAIModel("policy"), max_steps=5, verbosity_level=LogLevel.OFF)
print(agent.run(json.load(sys.stdin)["question"]))
