"""An agent of the OpenAI Agents SDK, over the Responses API."""

import json
import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)  # or it uploads every run to OpenAI

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081}


@function_tool
def count_stock(item: str) -> int:
    """Look up how many of an item are in stock."""
    return STOCK.get(item, 0)


agent = Agent(name="Clerk", instructions="You keep a warehouse.", model="policy", tools=[count_stock])
print(Runner.run_sync(agent, json.load(sys.stdin)["question"]).final_output)
