"""A Pydantic AI agent, over the Responses API."""

import json
import sys

import pydantic_ai

pydantic_ai.BANNER_ENABLED = False  # the banner also asks Pydantic's server for updates

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081}

agent = pydantic_ai.Agent("openai:policy", instructions="You keep a warehouse.")


@agent.tool_plain
def count_stock(item: str) -> int:
    """Look up how many of an item are in stock."""
    return STOCK.get(item, 0)


print(agent.run_sync(json.load(sys.stdin)["question"]).output)
