"""A LangChain agent, over Chat Completions."""

import json
import sys

import langsmith
from langchain.agents import create_agent

langsmith.configure(enabled=False)  # tracing, whatever the environment says

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081}


def count_stock(item: str) -> int:
    """Look up how many of an item are in stock."""
    return STOCK.get(item, 0)


agent = create_agent("openai:policy", tools=[count_stock], system_prompt="You keep a warehouse.")
result = agent.invoke({"messages": [{"role": "user", "content": json.load(sys.stdin)["question"]}]})
print(result["messages"][-1].text)
