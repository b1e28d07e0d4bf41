"""The anthropic client's tool runner, over the Messages API."""

import json
import sys

from anthropic import Anthropic, beta_tool

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081}


@beta_tool
def count_stock(item: str) -> str:
    """Look up how many of an item are in stock."""
    return str(STOCK.get(item, 0))


runner = Anthropic(open_telemetry=False).beta.messages.tool_runner(
    model="policy",
    max_tokens=4096,
    max_iterations=5,
    tools=[count_stock],
    messages=[{"role": "user", "content": json.load(sys.stdin)["question"]}],
)
print("".join(block.text for block in runner.until_done().content if block.type == "text"))
