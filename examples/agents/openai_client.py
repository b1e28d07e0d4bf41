"""A tool loop on the plain openai client, over Chat Completions."""

import json
import sys

from openai import OpenAI

STOCK = {"bolts": 4127, "nuts": 9313, "screws": 2650, "washers": 7081}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "count_stock",
            "description": "Look up how many of an item are in stock.",
            "parameters": {
                "type": "object",
                "properties": {"item": {"type": "string"}},
                "required": ["item"],
            },
        },
    }
]


def count_stock(item: str) -> int:
    return STOCK.get(item, 0)


client = OpenAI()
messages = [{"role": "user", "content": json.load(sys.stdin)["question"]}]
for _ in range(5):
    completion = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
    message = completion.choices[0].message
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        result = count_stock(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
print(message.content or "")
